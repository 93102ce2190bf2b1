"""What a code executor takes and gives."""

from dataclasses import dataclass


@dataclass
class CodeBlock:
    code: str
    language: str


@dataclass
class CodeResult:
    exit_code: int
    output: str
