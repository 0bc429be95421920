// 3x3 convolutions by Winograd's F(4x4, 3x3): 36 products for a tile of 16 outputs, where the plain sum takes 144.
// Tiles of 6x6 inputs and the filters are each transformed to 36 points. Each point is then one matrix product over
// the channels, and a last transform gives the outputs. Filters are transformed as they are used, so no copy is kept.
#pragma once

#include <omp.h>

#include <memory>
#include <utility>

#include "vectors.h"

// Contiguous fp32 tensors. Rows and columns are padded with one zero, and frames are not padded.
struct Convolution {
  const float* input;   // [batch, channels, frames + depth - 1, height, width]
  const float* weight;  // [filters, channels, depth, 3, 3]
  const float* bias;    // [filters], or null
  float* output;        // [batch, filters, frames, height, width]
  Size batch, channels, filters, frames, depth, height, width;
};

namespace winograd {

constexpr int POINTS = 36;
constexpr int GROUP = 48;                   // tiles that share one transform of the filters
constexpr int PLANES = 64;                  // input planes that are summed in one pass
constexpr int VECTORS = 2;                  // of filters, in one task
constexpr int FILTERS = VECTORS * LANES;
constexpr int ROWS = REGISTERS * 3 / 4 / VECTORS;  // tiles whose sums stay in registers
// Polynomials are taken at 0, +-A, +-B and infinity. These two round much less than the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;

// Each of the three transforms takes one row or column, at any stride.

inline void transform_input(const Floats* x, Size step, Floats* out, Size out_step) {
  const Floats even_a = x[4 * step] - BB * x[2 * step], odd_a = x[3 * step] - BB * x[step];
  const Floats even_b = x[4 * step] - AA * x[2 * step], odd_b = x[3 * step] - AA * x[step];
  const Floats first = even_a - AA * (x[2 * step] - BB * x[0]), last = x[5 * step] - BB * x[3 * step] - AA * odd_a;
  out[0] = first;
  out[out_step] = even_a + A * odd_a;
  out[2 * out_step] = even_a - A * odd_a;
  out[3 * out_step] = even_b + B * odd_b;
  out[4 * out_step] = even_b - B * odd_b;
  out[5 * out_step] = last;
}

inline void transform_filter(const Floats* x, Size step, Floats* out, Size out_step) {
  constexpr float AT_A = 1 / (2 * AA * (AA - BB)), AT_B = 1 / (2 * BB * (BB - AA));
  const Floats first = x[0], middle = x[step], last = x[2 * step];
  const Floats even_a = AT_A * first + AT_A * AA * last, even_b = AT_B * first + AT_B * BB * last;
  out[0] = first * (1 / (AA * BB));
  out[out_step] = even_a + AT_A * A * middle;
  out[2 * out_step] = even_a - AT_A * A * middle;
  out[3 * out_step] = even_b + AT_B * B * middle;
  out[4 * out_step] = even_b - AT_B * B * middle;
  out[5 * out_step] = last;
}

inline void transform_output(const Floats* x, Size step, Floats* out, Size out_step) {
  const Floats even_a = x[step] + x[2 * step], odd_a = x[step] - x[2 * step];
  const Floats even_b = x[3 * step] + x[4 * step], odd_b = x[3 * step] - x[4 * step];
  out[0] = x[0] + even_a + even_b;
  out[out_step] = A * odd_a + B * odd_b;
  out[2 * out_step] = AA * even_a + BB * even_b;
  out[3 * out_step] = AA * A * odd_a + BB * B * odd_b + x[5 * step];
}

template <int START, int... LANE>
inline Floats interleave(Floats one, Floats other, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(one, other, (START + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(one, other, Words{(START + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

// Transposes a square. Tensors have each channel's pixels side by side, and the transforms want a pixel's channels.
[[gnu::always_inline]] inline void transpose(Floats (&square)[LANES]) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Floats mixed[LANES];
#pragma GCC unroll 8
    for (int row = 0; row < LANES / 2; row++) {
      mixed[2 * row] = interleave<0>(square[row], square[row + LANES / 2], lanes);
      mixed[2 * row + 1] = interleave<LANES / 2>(square[row], square[row + LANES / 2], lanes);
    }
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) square[row] = mixed[row];
  }
}

// Reads `count` values from `start` on in each of `rows`, one row to a lane. A null row reads as zeros.
// `into` needs room for a whole last square.
inline void read_lanes(const float* const* rows, Size start, Size count, Floats* into) {
  for (Size at = 0; at < count; at += LANES) {
    Floats square[LANES];
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++)
      square[lane] = rows[lane] ? load(rows[lane] + start + at, count - at) : Floats{};
    transpose(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) into[at + lane] = square[lane];
  }
}

inline void write_lanes(const Floats* from, float* const* rows, Size start, Size count) {
  for (Size at = 0; at < count; at += LANES) {
    Floats square[LANES];
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) square[lane] = from[at + lane];
    transpose(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++)
      if (rows[lane]) store(rows[lane] + start + at, square[lane], count - at);
  }
}

// Adds [tiles, planes] times [planes, FILTERS] to `sums`, or with `is_first` overwrites them.
template <int COUNT = ROWS>
inline void multiply(const float* inputs, const Floats* filters, Floats* sums, Size tiles, Size planes, bool is_first) {
  for (; tiles >= COUNT; tiles -= COUNT, inputs += COUNT * PLANES, sums += COUNT * VECTORS) {
    Floats totals[COUNT * VECTORS] = {};
    for (Size plane = 0; plane < planes; plane++) {
#pragma GCC unroll 24
      for (int at = 0; at < COUNT * VECTORS; at++)
        totals[at] += inputs[at / VECTORS * PLANES + plane] * filters[plane * VECTORS + at % VECTORS];
    }
#pragma GCC unroll 24
    for (int at = 0; at < COUNT * VECTORS; at++) sums[at] = is_first ? totals[at] : sums[at] + totals[at];
  }
  if constexpr (COUNT > 1) multiply<COUNT * 2 / 3>(inputs, filters, sums, tiles, planes, is_first);
}

// For each point, [rows, vectors]. One more vector apart, so that the 36 do not share a set of the cache.
struct Points {
  Size step;
  std::unique_ptr<Floats[]> memory;

  Points(Size copies, Size vectors) : step(vectors + 1), memory(new Floats[copies * POINTS * step]) {}
  Floats* operator[](Size copy) const { return &memory[copy * POINTS * step]; }
};

// Tiles that lie side by side in one row of one frame.
struct Strip {
  Size sample, frame, top, left;
  Size first, count;  // among the tiles of its group
};

class Pass {
 public:
  Pass(const Convolution& convolution, int threads)
      : c(convolution),
        threads(threads),
        planes(c.channels * c.depth),
        chunks(ceil_div(planes, PLANES)),
        blocks(ceil_div(c.filters, FILTERS)),
        across(ceil_div(c.width, 4)),
        down(ceil_div(c.height, 4)),
        tiles(c.batch * c.frames * down * across),
        groups(ceil_div(tiles, GROUP)),
        group_size(std::min<Size>(GROUP, tiles)),
        groups_at_once(std::min(groups, ceil_div(4 * threads, blocks))),
        inputs(groups_at_once * chunks, group_size * PLANES / LANES),
        filters(threads, PLANES * VECTORS),
        sums(threads, group_size * VECTORS) {}

  void run() const {
#pragma omp parallel num_threads(threads)
    for (Size start = 0; start < groups; start += groups_at_once) {
      const Size count = std::min(groups_at_once, groups - start);
#pragma omp for collapse(2)
      for (Size slot = 0; slot < count; slot++)
        for (Size plane = 0; plane < planes; plane += LANES) transform_inputs(start + slot, slot, plane);
#pragma omp for collapse(2) schedule(dynamic)
      for (Size slot = 0; slot < count; slot++)
        for (Size block = 0; block < blocks; block++) convolve(start + slot, slot, block * FILTERS);
    }
  }

 private:
  static constexpr int LINE = 4 * GROUP + 2 + LANES;  // pixels in a row of the longest strip
  const Convolution& c;
  const int threads;
  const Size planes;  // of the input, that one output frame reads
  const Size chunks, blocks;  // of planes, and of filters
  const Size across, down, tiles, groups, group_size, groups_at_once;
  const Points inputs, filters, sums;

  Size tiles_in(Size group) const { return std::min<Size>(GROUP, tiles - group * GROUP); }

  template <class Function>
  void for_each_strip(Size group, Function function) const {
    for (Size first = 0; first < tiles_in(group);) {
      const Size tile = group * GROUP + first, row = tile / across, image = row / down;
      const Size count = std::min(across - tile % across, tiles_in(group) - first);
      function(Strip{image / c.frames, image % c.frames, 4 * (row % down), 4 * (tile % across), first, count});
      first += count;
    }
  }

  const float* input_plane(const Strip& strip, Size plane) const {
    const Size channel = strip.sample * c.channels + plane / c.depth;
    const Size frame = channel * (c.frames + c.depth - 1) + strip.frame + plane % c.depth;
    return plane < planes ? c.input + frame * c.height * c.width : nullptr;
  }

  float* output_plane(const Strip& strip, Size filter) const {
    const Size frame = (strip.sample * c.filters + filter) * c.frames + strip.frame;
    return filter < c.filters ? c.output + frame * c.height * c.width : nullptr;
  }

  // Transforms a group's tiles in one vector of planes.
  void transform_inputs(Size group, Size slot, Size plane) const {
    Floats* points = inputs[slot * chunks + plane / PLANES] + plane % PLANES / LANES;
    for_each_strip(group, [&](const Strip& strip) {
      const float* sources[LANES];
      for (int lane = 0; lane < LANES; lane++) sources[lane] = input_plane(strip, plane + lane);
      Floats lines[6][LINE];
      const Size length = 4 * strip.count + 2, padding = strip.left == 0;
      const Size left = strip.left - 1 + padding, inside = std::min(length - padding, c.width - left);
      for (Size row = 0; row < 6; row++) {
        const Size y = strip.top - 1 + row, count = 0 <= y && y < c.height ? inside : 0;
        lines[row][0] = Floats{};
        read_lanes(sources, y * c.width + left, count, lines[row] + padding);
        std::fill(lines[row] + padding + count, lines[row] + length, Floats{});
      }
      Floats columns[6][LINE];
      for (Size x = 0; x < length; x++) transform_input(lines[0] + x, LINE, columns[0] + x, LINE);
      for (Size row = 0; row < 6; row++) {
        Floats* out = points + 6 * row * inputs.step + strip.first * (PLANES / LANES);
        for (Size tile = 0; tile < strip.count; tile++)
          transform_input(columns[row] + 4 * tile, 1, out + tile * (PLANES / LANES), inputs.step);
      }
    });
  }

  // Transforms `count` planes of one vector of filters.
  void transform_filters(Size filter, Size plane, Size count, Floats* points) const {
    const float* sources[LANES];
    for (int lane = 0; lane < LANES; lane++)
      sources[lane] = filter + lane < c.filters ? c.weight + (filter + lane) * planes * 9 : nullptr;
    Floats weights[PLANES * 9];
    read_lanes(sources, plane * 9, count * 9, weights);
    for (Size at = 0; at < count; at++) {
      Floats columns[6][3];
      for (int x = 0; x < 3; x++) transform_filter(weights + at * 9 + x, 3, columns[0] + x, 3);
      for (int row = 0; row < 6; row++)
        transform_filter(columns[row], 1, points + 6 * row * filters.step + at * VECTORS, filters.step);
    }
  }

  // Writes a group's outputs for one vector of filters.
  void transform_outputs(Size group, Size filter, const Floats* points) const {
    const Floats bias = c.bias ? load(c.bias + filter, c.filters - filter) : Floats{};
    for_each_strip(group, [&](const Strip& strip) {
      Floats lines[4][LINE];
      for (Size tile = 0; tile < strip.count; tile++) {
        Floats columns[4][6];
        for (int x = 0; x < 6; x++)
          transform_output(points + x * sums.step + (strip.first + tile) * VECTORS, 6 * sums.step, columns[0] + x, 6);
        for (int row = 0; row < 4; row++) {
          transform_output(columns[row], 1, lines[row] + 4 * tile, 1);
          for (int x = 0; x < 4; x++) lines[row][4 * tile + x] += bias;
        }
      }
      float* targets[LANES];
      for (int lane = 0; lane < LANES; lane++) targets[lane] = output_plane(strip, filter + lane);
      const Size count = std::min(4 * strip.count, c.width - strip.left);
      for (Size row = 0; row < std::min<Size>(4, c.height - strip.top); row++)
        write_lanes(lines[row], targets, (strip.top + row) * c.width + strip.left, count);
    });
  }

  // Computes a group's outputs for one block of filters.
  void convolve(Size group, Size slot, Size filter) const {
    Floats *own_filters = filters[omp_get_thread_num()], *own_sums = sums[omp_get_thread_num()];
    for (Size chunk = 0; chunk < chunks; chunk++) {
      const Size count = std::min<Size>(PLANES, planes - chunk * PLANES);
      for (int vector = 0; vector < VECTORS; vector++)
        transform_filters(filter + vector * LANES, chunk * PLANES, count, own_filters + vector);
      for (Size point = 0; point < POINTS; point++) {
        const float* left = (const float*)(inputs[slot * chunks + chunk] + point * inputs.step);
        const Floats* right = own_filters + point * filters.step;
        multiply(left, right, own_sums + point * sums.step, tiles_in(group), count, chunk == 0);
      }
    }
    for (int vector = 0; vector < VECTORS && filter + vector * LANES < c.filters; vector++)
      transform_outputs(group, filter + vector * LANES, own_sums + vector);
  }
};

}  // namespace winograd
