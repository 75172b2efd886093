"""The iCEBreaker. Its single-port RAMs are excluded: a bitstream cannot initialize them."""

from binsum.boards.board import Board, Resources

BOARD = Board(
    name="icebreaker",
    part="iCE40UP5K",
    family="ice40",
    clock=24,
    supply=Resources(luts=5280, flip_flops=5280, rams=30),
    ram_bits=4096,
    platform="amaranth_boards.icebreaker:ICEBreakerPlatform",
    loader="ice40_generic",
)
