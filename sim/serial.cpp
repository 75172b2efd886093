// A UART bridge around a Verilated board: the bytes of standard input are serialized onto the
// model's rx, and the bytes on its tx go to standard output. The arguments are
//
//     CYCLES_PER_BIT RESET_CYCLES IDLE_CYCLES RESPONSE_CYCLES IDLE_TIMEOUT_MILLISECONDS
//
// The model first runs for RESET_CYCLES with an idle line. The clock pauses after IDLE_CYCLES
// without a byte in either direction or, if the model never stops transmitting, after
// RESPONSE_CYCLES without input. The program exits if no input then arrives within the timeout.

#include <poll.h>
#include <unistd.h>

#include <cstdlib>

#include "Vtop.h"

static Vtop* top;
static double cycles_per_bit;
static long cycle, last_byte_cycle;

// Samples each bit at its center. Like a real UART, it drops a byte whose stop bit is low.
static void sample_tx() {
    static long start_cycle;
    static int bit_index = -1, character;
    if (bit_index < 0) {
        if (top->tx) return;
        start_cycle = cycle;
        bit_index = character = 0;
    }
    if (cycle - start_cycle < (bit_index + 0.5) * cycles_per_bit) return;
    character |= top->tx << bit_index;
    if (++bit_index < 10) return;
    const unsigned char byte = character >> 1;
    if (character >> 9 && write(STDOUT_FILENO, &byte, 1) != 1) std::exit(0);
    bit_index = -1;
    last_byte_cycle = cycle;
}

static void send_bit(bool level) {
    static double end_cycle;
    top->rx = level;
    for (end_cycle += cycles_per_bit; cycle < end_cycle; cycle++) {
        top->clk = 0;
        top->eval();
        top->clk = 1;
        top->eval();
        sample_tx();
    }
}

int main(int, char** arguments) {
    cycles_per_bit = std::atof(arguments[1]);
    const long reset_cycles = std::atol(arguments[2]);
    const long idle_cycles = std::atol(arguments[3]);
    const long response_cycles = std::atol(arguments[4]);
    const int idle_timeout = std::atoi(arguments[5]);
    long last_input_cycle = 0;
    top = new Vtop{""};
    top->locked = 1;
    while (cycle < reset_cycles) send_bit(true);
    for (pollfd input{STDIN_FILENO, POLLIN, 0};;) {
        const bool is_paused =
            cycle - last_byte_cycle >= idle_cycles || cycle - last_input_cycle >= response_cycles;
        if (!poll(&input, 1, is_paused ? idle_timeout : 0)) {
            if (is_paused) return 0;
            send_bit(true);
            continue;
        }
        unsigned char byte;
        if (read(STDIN_FILENO, &byte, 1) != 1) return 0;
        for (int bits = 0x200 | byte << 1; bits; bits >>= 1) send_bit(bits & 1);
        last_byte_cycle = last_input_cycle = cycle;
    }
}
