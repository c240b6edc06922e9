// A chain whose kinds of step are known when compiling, run on strips that stay in registers.
//
// It has the interpreter's arithmetic, without its pass over a sheet for each step.
#pragma once

#include "cpu/simd/number.h"
#include "cpu/simd/reductions.h"

namespace jax_fused::cpu {
namespace {

// A vector of channels from each of N pixels.
template <int N, typename Lanes>
struct Place {
  Offsets<N> pixels, starts;  // Of the rows, in pixels and in elements.
  int64_t first_of_segment;   // In the per-channel arrays.
  int64_t channel;
  Lanes lanes;

  Strip<N> Read(DType dtype, const void* tensor) const {
    return Load(dtype, tensor, starts, channel, lanes);
  }
  Vec ReadChannels(const float* array) const {
    return Load(array + first_of_segment + channel, lanes);
  }
  void Write(DType dtype, void* tensor, const Strip<N>& values) const {
    Store(dtype, tensor, starts, channel, values, lanes);
  }

  Strip<N> ReadFlags(const void* tensor, bool per_pixel) const {
    const uint8_t* const flags = static_cast<const uint8_t*>(tensor);
    if (per_pixel) return Map([&](int64_t pixel) { return Splat(flags[pixel]); }, pixels);
    const auto whole = [&](int64_t start) {
      return __builtin_convertvector(Widen(LoadAs<Bytes>(flags + start + channel, lanes)), Vec);
    };
    return Map(whole, starts);
  }
};

template <typename Body>
void ForEachPlace(const Extent extent, const RowBlock block, Body body) {
  const int64_t first_of_segment = int64_t{block.segment} * extent.channels;
  ForEachStrip(block.rows, extent.channels, [&]<int N>(Offsets<N> strip) {
    const Offsets<N> pixels = OffsetsOf(strip, block.row, 1);
    const Offsets<N> starts = OffsetsOf(pixels, 0, extent.channels);
    ForEachVector(block.channels, [&]<typename Lanes>(int64_t channel, Lanes lanes) {
      body(Place<N, Lanes>{pixels, starts, first_of_segment, block.channel + channel, lanes});
    });
  });
}

// The end of a chain.
template <typename... Kinds>
struct Unrolled {
  static bool Matches(const Step*, int count) { return count == 0; }
  explicit Unrolled(const Step*) {}

  template <int N>
  Strip<N> Forward(DType, const auto&, const Strip<N>& values) const {
    return values;
  }
  template <int N>
  Strip<N> Backward(DType, const auto&, const Strip<N>&, const Strip<N>& g, const Partial&,
                    int) const {
    return g;
  }
};

template <typename Kind, typename... Others>
class Unrolled<Kind, Others...> {
 public:
  static bool Matches(const Step* steps, int count) {
    if (count == 0 || steps->kind != Steps::kIndexOf<Kind> || steps->gradient) return false;
    if (steps->rounds_sums) return false;
    if (kTraits.operand && (!steps->operand || steps->per_pixel || steps->wide_operand))
      return false;
    return Unrolled<Others...>::Matches(steps + 1, count - 1);
  }
  explicit Unrolled(const Step* steps) : step_(*steps), others_(steps + 1) {}

  template <int N, typename Lanes>
  Strip<N> Forward(DType dtype, const Place<N, Lanes>& place, Strip<N> values) const {
    return others_.Forward(dtype, place, Apply(place, Value, values, Operand(dtype, place)));
  }

  // Takes `g` from the chain's output to its input. The steps' sums go to `plane` and on.
  template <int N, typename Lanes>
  Strip<N> Backward(DType dtype, const Place<N, Lanes>& place, Strip<N> values, Strip<N> g,
                    const Partial& partial, int plane) const {
    const bool sums = kTraits.affine && step_.sum, centred = kTraits.affine && step_.centred_sum;
    Strip<N> operand = Operand(dtype, place);
    Strip<N> later = others_.Backward(dtype, place, Apply(place, Value, values, operand), g,
                                      partial, plane + sums + centred);
    Strip<N> terms = Apply(place, Reverse<&Gradients::sum>, values, operand, later);
    Strip<N> centred_terms = Apply(place, Reverse<&Gradients::centred_sum>, values, operand, later);
    Strip<N> earlier = Apply(place, Reverse<&Gradients::input>, values, operand, later);
    if (sums) partial.Add(plane, place.channel, place.lanes, Sum(terms));
    if (centred) partial.Add(plane + sums, place.channel, place.lanes, Sum(centred_terms));
    return earlier;
  }

 private:
  using Inputs = StepInputs<Number>;
  using Gradients = StepGradients<Number>;
  static constexpr StepTraits kTraits = Kind::kTraits;
  static_assert(!kTraits.alphas);

  static constexpr auto Value = [](Vec v, Inputs& in) { return Kind::Value(Number(v), in).v; };
  template <Number Gradients::* kPart>
  static constexpr auto Reverse =
      [](Vec v, Inputs& in, Vec g) { return (Kind::Reverse(Number(v), Number(g), in).*kPart).v; };

  template <int N, typename Lanes>
  Strip<N> Operand(DType dtype, const Place<N, Lanes>& place) const {
    if constexpr (kTraits.flags) return place.ReadFlags(step_.operand, step_.per_pixel);
    if constexpr (kTraits.operand) return place.Read(dtype, step_.operand);
    return Generate(Count<N>{}, [](int) { return Vec{}; });
  }

  // Calls `function(value, inputs, others...)` for each row.
  template <int N, typename Lanes, typename Function, typename... Strips>
  Strip<N> Apply(const Place<N, Lanes>& place, Function function, const Strip<N>& values,
                 const Strip<N>& operand, const Strips&... others) const {
    const auto row = [&](const float* array) {
      return kTraits.affine ? place.ReadChannels(array) : Vec{};
    };
    Vec mean = row(step_.affine.mean), scale = row(step_.affine.scale);
    Vec offset = row(step_.affine.offset);
    const auto apply = [&](Vec v, Vec own, auto... rest) {
      Inputs in = {mean, scale, offset, own, step_.alpha, step_.tie};
      return function(v, in, rest...);
    };
    return Map(apply, values, operand, others...);
  }

  const Step step_;
  const Unrolled<Others...> others_;
};

// Each runs a call whose chain has these kinds of step, and returns false for any other.
template <typename... Kinds>
[[gnu::flatten, gnu::noinline]] bool RunUnrolled(const PointwiseCall& call, const RowBlock& block) {
  if (!Unrolled<Kinds...>::Matches(call.chain.steps, call.chain.count)) return false;
  const Unrolled<Kinds...> chain(call.chain.steps);
  const DType dtype = call.dtype, y_dtype = call.y_dtype;
  const void* const x = call.x;
  void* const y = call.y;
  const Partial partial(block.partial, 0);
  if (partial) Partial(block.partial, block.channel).Clear(block.channels);
  ForEachPlace(call.extent, block, [&](auto place) {
    auto values = chain.Forward(dtype, place, place.Read(dtype, x));
    if (y) place.Write(y_dtype, y, values);
    if (partial) partial.Add(0, place.channel, place.lanes, Sum(values));
  });
  return true;
}

template <typename... Kinds>
[[gnu::flatten, gnu::noinline]] bool RunUnrolled(const PointwiseBackwardCall& call,
                                                 const RowBlock& block) {
  if (!call.dy || !Unrolled<Kinds...>::Matches(call.chain.steps, call.chain.count)) return false;
  const Unrolled<Kinds...> chain(call.chain.steps);
  const DType dtype = call.dtype, y_dtype = call.y_dtype;
  const void *const x = call.x, *const dy = call.dy, *const add = call.add;
  const float* const dsum = call.dsum;
  void* const dx = call.dx;
  const Partial partial(block.partial, 0);
  if (partial) Partial(block.partial, block.channel).Clear(block.channels);
  ForEachPlace(call.extent, block, [&](auto place) {
    auto g = place.Read(y_dtype, dy);
    if (dsum) g = g + place.ReadChannels(dsum);
    g = chain.Backward(dtype, place, place.Read(dtype, x), g, partial, 0);
    if (dx) place.Write(dtype, dx, add ? g + place.Read(dtype, add) : g);
  });
  return true;
}

}  // namespace
}  // namespace jax_fused::cpu
