// The entry points. `ops.py` has checked every shape, stride and dtype; block ids are checked here.
// Each is one parallel region, on the OpenMP threads that torch uses, and returns null or why it failed.

#include <string>

#include "adapters.h"
#include "attention.h"
#include "convolution.h"
#include "experts.h"

// Attention and a gated MLP, each after a norm and added to its input. The MLP may be absent.
struct Layer {
  Norm attention_norm, query_norm, key_norm, mlp_norm;
  Projection qkv, output, gate_up, down;
  Heads heads;
  LowRank qkv_adapters[3], output_adapters[1], gate_up_adapters[2], down_adapters[1];
};

template <class Function>
static const char* reporting(Function function) {
  static thread_local std::string message;
  try {
    function();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

// `sin` has its first half negated.
static void rotate(float* head, Size size, const float* cos, const float* sin) {
  for (Size first = 0, second = size / 2; second < size; first++, second++) {
    const float one = head[first], other = head[second];
    head[first] = one * cos[first] + other * sin[first];
    head[second] = other * cos[second] + one * sin[second];
  }
}

extern "C" const char* project(
    const Projection& projection, void* input, void* output, Array::Type type, Size rows, int threads) {
  return reporting([&] {
    if (rows > MAX_ROWS) throw std::length_error("too many rows");
    Rows wide(rows, projection.width);
    for (Size row = 0; row < rows; row++) Array{input, type}.read(row * wide.width, wide.width, wide[row]);
#pragma omp parallel num_threads(threads)
    projection.apply(wide, [&](Size row, Size at, float sum) {
      Array{output, type}.write(row * projection.outputs + at, 1, &sum);
    });
  });
}

// `qkv` is in fp32, and holds each token's queries, keys and values end to end.
extern "C" const char* attend(
    const Heads& heads, const Pages& pages, const Pool& pool, const float* qkv, void* output, int threads) {
  return reporting([&] {
    Attention attention(heads, pages, pool, threads);
    Rows attended(pages.num_tokens, heads.queries * heads.size);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
      for (Size token = 0; token < pages.num_tokens; token++)
        attention.add(token, qkv + token * (heads.queries + 2 * heads.keys) * heads.size);
      attention.attend(attended);
    }
    for (Size token = 0; token < pages.num_tokens; token++)
      Array{output, pool.keys.type}.write(token * attended.width, attended.width, attended[token]);
  });
}

// The input, the rotary tables and the output have the pool's type. `adapters` is null, or each row's.
extern "C" const char* run_layer(const Layer& layer, const Pages& pages, const Pool& pool, void* input, void* cos,
                                 void* sin, const int32_t* adapters, void* output, int threads) {
  return reporting([&] {
    const Heads& heads = layer.heads;
    const Size rows = pages.num_tokens, width = layer.qkv.width;
    const Array::Type type = pool.keys.type;
    if (rows > MAX_ROWS) throw std::length_error("too many rows");
    Attention attention(heads, pages, pool, threads);
    Rows hidden(rows, width), normalized(rows, width), qkv(rows, layer.qkv.outputs);
    Rows attended(rows, layer.output.width), gated(rows, layer.down.width);
    Rows cosines(rows, heads.size), sines(rows, heads.size);
    Additions to_qkv(layer.qkv_adapters, 3, adapters, rows, layer.qkv.outputs);
    Additions to_output(layer.output_adapters, 1, adapters, rows, width);
    Additions to_gate_up(layer.gate_up_adapters, 2, adapters, rows, layer.gate_up.outputs);
    Additions to_down(layer.down_adapters, 1, adapters, rows, width);
    const auto normalize = [&](const Norm& norm, Size row) {
      std::copy_n(hidden[row], width, normalized[row]);
      norm.apply(normalized[row], width);
    };
    const auto keep_in_qkv = [&](Size row, Size at, float sum) { qkv[row][at] = sum; };
    const auto add_to_hidden = [&](Size row, Size at, float sum) { hidden[row][at] += sum; };
    for (Size row = 0; row < rows; row++) {
      Array{input, type}.read(row * width, width, hidden[row]);
      Array{cos, type}.read(row * heads.size, heads.size, cosines[row]);
      Array{sin, type}.read(row * heads.size, heads.size, sines[row]);
      normalize(layer.attention_norm, row);
    }
#pragma omp parallel num_threads(threads)
    {
      layer.qkv.apply(normalized, keep_in_qkv, to_qkv.compute(normalized));
#pragma omp for
      for (Size row = 0; row < rows; row++) {
        for (Size head = 0; head < heads.queries + heads.keys; head++) {
          (head < heads.queries ? layer.query_norm : layer.key_norm).apply(qkv[row] + head * heads.size, heads.size);
          rotate(qkv[row] + head * heads.size, heads.size, cosines[row], sines[row]);
        }
        attention.add(row, qkv[row]);
      }
      attention.attend(attended);
      layer.output.apply(attended, add_to_hidden, to_output.compute(attended));
      if (layer.down.weight.data) {
#pragma omp for
        for (Size row = 0; row < rows; row++) normalize(layer.mlp_norm, row);
        layer.gate_up.apply_gated(normalized, gated, SILU, to_gate_up.compute(normalized));
        layer.down.apply(gated, add_to_hidden, to_down.compute(gated));
      }
    }
    for (Size row = 0; row < rows; row++) Array{output, type}.write(row * width, width, hidden[row]);
  });
}

// The input and the output are in fp32, and the output starts at zero.
extern "C" const char* run_experts(
    const Experts& experts, const Routing& routing, const float* input, float* output, int threads) {
  return reporting([&] { mix(experts, routing, input, output, threads); });
}

extern "C" const char* convolve(const Convolution& convolution, int threads) {
  return reporting([&] { winograd::Pass(convolution, threads).run(); });
}

// Says whether `narrow` holds the very values of `wide`, bit for bit.
extern "C" bool same_values(const float* wide, const Array& narrow, Size count, int threads) {
  bool differs = false;
#pragma omp parallel num_threads(threads) reduction(|| : differs)
  narrow.typed([&](auto* values) {
    Words differences = {};
#pragma omp for schedule(static) nowait
    for (Size at = 0; at < count; at += LANES)
      differences |= (Words)load(wide + at, count - at) ^ (Words)load(values + at, count - at);
    for (int lane = 0; lane < LANES; lane++) differs = differs || differences[lane];
  });
  return !differs;
}
