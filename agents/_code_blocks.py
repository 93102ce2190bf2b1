"""What a code executor takes and gives. Events hold these too."""

from dataclasses import dataclass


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
