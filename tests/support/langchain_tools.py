"""LangChain tools that a config can name."""

from langchain_core.tools import BaseTool, tool


@tool
def add(a: int, b: int = 2) -> int:
    """Add two numbers."""
    return a + b


class Greeter(BaseTool):
    name: str = "greet"
    description: str = "Greets."
    greeting: str = "Hello"
    api_key: str = ""

    def _run(self, who: str, run_manager=None):
        return f"{self.greeting}, {who}"
