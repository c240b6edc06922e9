// The pointwise stages on one block of rows, for the chains that have no compiled form.
//
// They are interpreted, but for the three passes of a masked norm, which are unrolled.
#pragma once

#include "cpu/simd/interpreter.h"
#include "cpu/simd/unrolled.h"

namespace jax_fused::cpu {
namespace {

// Calls `body(sheet, partial)` for each sheet of a block.
template <typename Body>
void ForEachBlockSheet(const PointwiseOperands& call, const RowBlock& block, Body body) {
  const Partial partial(block.partial, block.channel);
  if (partial) partial.Clear(block.channels);
  Sheet sheet(
      {call.dtype, call.extent.channels, block.segment, block.rows, block.channel, block.channels});
  sheet.ForEach([&](int64_t row) { return block.row + row; }, [&] { body(sheet, partial); });
}

void Pointwise(const PointwiseCall& call, const RowBlock& block) {
  if (RunUnrolled<steps::Affine, steps::Keep>(call, block)) return;
  if (RunUnrolled<steps::Affine, steps::Keep, steps::Add>(call, block)) return;
  ForEachBlockSheet(call, block, [&](const Sheet& sheet, const Partial& partial) {
    SheetValues values;
    sheet.Read(call.dtype, call.x, values);
    RunForward(call.chain, sheet, values);
    if (call.y) sheet.Write(call.y_dtype, call.y, values);
    if (partial) sheet.AddTo(partial, 0, values);
  });
}

void PointwiseBackward(const PointwiseBackwardCall& call, const RowBlock& block) {
  if (RunUnrolled<steps::Affine, steps::Keep, steps::Affine, steps::Keep>(call, block)) return;
  ForEachBlockSheet(call, block, [&](const Sheet& sheet, const Partial& partial) {
    SheetValues g;
    sheet.Read(call.y_dtype, call.dy, g);
    if (call.dsum) {
      SheetChannels dsum;
      sheet.ReadChannels(call.dsum, dsum);
      for (int i = 0; i < sheet.count(); ++i) g[i] = g[i] + dsum[i];
    }
    RunBackward(call.chain, sheet, call.x, call.add, g, partial);
    if (!call.dx) return;
    AddTensor(sheet, call.add, g);
    sheet.Write(call.dtype, call.dx, g);
  });
}

}  // namespace
}  // namespace jax_fused::cpu
