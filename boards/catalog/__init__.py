"""One module per board. A module that defines ``BOARD`` is all that a new board needs."""

from importlib import import_module
from pkgutil import iter_modules

from binsum.boards.board import Board
from binsum.support.errors import BinsumError


def load_boards() -> dict[str, Board]:
    """Return the ``BOARD`` of each module in this package, by name."""
    modules = iter_modules(__path__, f"{__name__}.")
    boards = (import_module(module.name).BOARD for module in modules)
    return {board.name: board for board in boards}


def find_board(name: str) -> Board:
    boards = load_boards()
    if name not in boards:
        raise BinsumError(f"There is no board {name!r}. Choose from {', '.join(boards)}.")
    return boards[name]
