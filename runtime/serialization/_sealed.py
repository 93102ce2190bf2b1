"""A list that has been stored. It is encoded and copied as a plain one."""

from typing import Any, NoReturn

HOW_TO_EDIT = "Call clear() on the context, and add changed copies, which model_copy(deep=True) makes."


class SealedList(list[Any]):
    __slots__ = ()

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise AttributeError(
            "This list is a stored message's content, and the store would miss a change to it. "
            f"For a list of your own, copy it with list(). To change the history: {HOW_TO_EDIT}"
        )

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
