"""The commands and Python blocks that the documentation shows.

`needs: WHAT` in a command's comment marks it as one that the tests cannot run. On a line of its own, the comment
marks the rest of its block. A block whose first line is `# NAME.py` or `# NAME.toml` is a file of that name.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.command import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
MARK = re.compile(r"#.*\bneeds: \S")
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml))\n")
SHELLS = ("sh", "bash", "shell", "console")


@dataclass(frozen=True)
class Example:
    # shell, python, or the name of the file that it is.
    kind: str
    text: str
    is_marked: bool = False


def examples_in(page: Path) -> Iterator[Example]:
    for language, block in FENCE.findall(page.read_text()):
        if named := FILE_NAME.match(block):
            yield Example(named[1], block)
        elif language == "python":
            yield Example("python", block, bool(MARK.search(block)))
        elif language in SHELLS or re.search(r"(?m)^ *runner ", block):
            yield from _commands(block)


def _commands(block: str) -> Iterator[Example]:
    is_rest_marked = False
    for line in map(str.strip, block.replace("\\\n", " ").splitlines()):
        if line.startswith("#"):
            is_rest_marked |= bool(MARK.match(line))
        elif line:
            yield Example("shell", line, is_rest_marked or bool(MARK.search(line)))


def runner_calls(line: str) -> Iterator[list[str]]:
    """The arguments of each `runner` in a line of shell."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, arguments = True, None
    for word in [*lexer, ";"]:
        if word and set(word) <= set(lexer.punctuation_chars):
            if arguments is not None:
                yield arguments
            arguments = None
        elif arguments is not None:
            arguments.append(word)
        elif word == "runner" or word.endswith("bin/runner"):
            arguments = []


def mentions_in(page: Path) -> list[str]:
    """Commands inside sentences and tables. They may have placeholders, and leave arguments out."""
    return re.findall(r"`(runner [a-z-][^`]*)`", FENCE.sub("", page.read_text()))
