// The main program of a Verilated model. By default it is cocotb's simulator. With
//
//     --stream INPUTS OUTPUTS INPUT_BYTES INPUT_BEATS OUTPUT_BYTES OUTPUT_BEATS SCORE_BYTES
//              FLAG_BYTES TIMEOUT
//
// it is the stream driver: it sends the frames in the file INPUTS through the model at full rate,
// and writes the output frames to the file OUTPUTS. TIMEOUT is in cycles.

#define main cocotb_main
#include "verilator.cpp"
#undef main

#include <cstdio>
#include <cstdlib>
#include <cstring>

static int report_error(const char* message) {
    std::fprintf(stderr, "%s\n", message);
    return 1;
}

static void pulse_clock(Vtop& top) {
    top.clk = 1;
    top.eval();
    top.clk = 0;
}

struct Config {
    long input_bytes, input_beats, output_bytes, output_beats, score_bytes, flag_bytes;
    long timeout_cycles;
};

static int stream_frames(std::FILE* inputs, std::FILE* outputs, const Config& config) {
    if (!inputs || !outputs) return report_error("cannot open the input or output file");
    Vtop top{""};
    top.rst = 1;
    top.eval();
    pulse_clock(top);
    top.rst = 0;
    top.m_axis_tready = 1;

    // Verilator stores a port of any width as little-endian bytes, as the files do.
    long beats_sent = 0, beats_received = 0;
    const auto drive_input = [&] {
        top.s_axis_tvalid = std::fread(&top.s_axis_tdata, config.input_bytes, 1, inputs);
        top.s_axis_tlast = ++beats_sent % config.input_beats == 0;
    };
    drive_input();
    long pending_frames = 0, wait_cycles = 0;
    unsigned char flag = 0;
    for (long cycle = 1; top.s_axis_tvalid || pending_frames; ++cycle) {
        top.eval();
        if (Verilated::gotFinish()) return report_error("the design ended the simulation");
        const bool is_accepted = top.s_axis_tvalid && top.s_axis_tready;
        pending_frames += is_accepted && top.s_axis_tlast;
        if (top.m_axis_tvalid) {
            if (!pending_frames) return report_error("an output although no frame is pending");
            if (!std::fwrite(&top.m_axis_tdata, config.output_bytes, 1, outputs)) break;
            std::fwrite(&top.scores, config.score_bytes, 1, outputs);
            if (beats_received % config.output_beats == 0) flag = top.m_axis_tuser;
            if (flag != top.m_axis_tuser) return report_error("m_axis_tuser changed within a frame");
            if (++beats_received % config.output_beats == 0) {
                std::fwrite(&flag, config.flag_bytes, 1, outputs);
                --pending_frames;
            }
            wait_cycles = 0;
        } else if (++wait_cycles > config.timeout_cycles) {
            return report_error("the design hangs: timeout while waiting for an output");
        }
        // The caller's watchdog needs the file to grow, even if outputs are small and infrequent.
        if (cycle % 16384 == 0) std::fflush(outputs);
        pulse_clock(top);
        if (is_accepted) drive_input();
    }
    const bool failed = std::ferror(outputs) || std::fclose(outputs);
    return failed ? report_error("cannot write the output file") : 0;
}

int main(int argc, char** argv) {
    if (argc != 11 || std::strcmp(argv[1], "--stream")) return cocotb_main(argc, argv);
    const auto parse_number = [&](int index) { return std::atol(argv[index]); };
    return stream_frames(std::fopen(argv[2], "rb"), std::fopen(argv[3], "wb"),
                         {parse_number(4), parse_number(5), parse_number(6), parse_number(7),
                          parse_number(8), parse_number(9), parse_number(10)});
}
