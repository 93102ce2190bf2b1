"""What a code executor takes and gives. Events hold these too."""

from dataclasses import dataclass, field


@dataclass
class CodeBlock:
    code: str
    language: str


@dataclass
class CodeResult:
    exit_code: int
    output: str


@dataclass
class CommandLineCodeResult(CodeResult):
    code_file: str | None = None
    """The file that the first block was written to."""
    temporary_folder: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    """The name of the work folder, if it is a temporary one."""
    left_files: bool = field(default=False, kw_only=True, compare=False, repr=False)
    """Whether that folder holds any file that code has saved."""
