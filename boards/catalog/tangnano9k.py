"""The Tang Nano 9K."""

from binsum.boards.board import Board, Resources

BOARD = Board(
    name="tangnano9k",
    part="GW1NR-9C",
    family="gowin",
    clock=27,
    supply=Resources(luts=8640, flip_flops=6480, rams=26),
    ram_bits=18432,
    platform="amaranth_boards.tang_nano_9k:TangNano9kPlatform",
    loader="tangnano9k",
    # The platform has no connectors. Pins 79 to 86 are on the headers too, but in a 1.8 V bank.
    header_pins=tuple(map(str, (*range(25, 43), 48, 49, 51, *range(53, 58), 63, *range(68, 78)))),
)
