"""The ULX3S, with the largest of its four parts."""

from binsum.boards.board import Board, Resources

BOARD = Board(
    name="ulx3s",
    part="LFE5U-85F",
    family="ecp5",
    clock=100,
    supply=Resources(luts=83640, flip_flops=83640, rams=208),
    ram_bits=18432,
    platform="amaranth_boards.ulx3s:ULX3S_85F_Platform",
    loader="ulx3s",
    # Unless wifi_gpio0 is high, the ESP32's default firmware can reconfigure the FPGA after a few
    # seconds. Up to v3.0.x it is pin L2 (esp32.gpio0). From v3.1 it is F1, which amaranth-boards
    # calls esp32.en after its use on the earlier revisions, where high is its idle level. Driving
    # both serves every revision; on v3.1, L2 goes to the ESP32's general-purpose GPIO22.
    tied_high=("esp32.gpio0", "esp32.en"),
)
