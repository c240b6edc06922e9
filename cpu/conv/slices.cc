#include "cpu/conv/slices.h"

#include <cstring>

#include "cpu/chunks.h"

namespace jax_fused::cpu {
namespace {

Affine RowOf(const Affine& affine, int channels, const Slice& slice, int segment) {
  if (!affine) return {};
  const int64_t first = int64_t{segment} * channels + slice.first_channel;
  return {affine.mean + first, affine.scale + first, affine.offset + first};
}

void ClearSpareLanes(const RowCopy& copy, int lanes) {
  const int spare = RoundUp(copy.channels, lanes) - copy.channels;
  const int slab = copy.channels >> copy.slabs.shift;
  const int64_t place = slab * copy.slabs.pitch + copy.channels - (slab << copy.slabs.shift);
  const int bytes = copy.packing == Packing::kChannelPairs ? 2 : 4;
  for (int row = 0; spare > 0 && row < copy.rows; ++row) {
    std::memset(reinterpret_cast<char*>(copy.to + row * copy.pitch) + place * bytes, 0,
                spare * bytes);
  }
}

}  // namespace

Source SliceOf(const Source& whole, const Slice& slice, int segment) {
  return {.dtype = whole.dtype,
          .data = slice.x,
          .channels = slice.channels,
          .affine = RowOf(whole.affine, whole.channels, slice, segment),
          .activation = whole.activation};
}

Sink SliceOf(const Sink& whole, const Slice& slice, int segment) {
  return {.dtype = whole.dtype,
          .data = slice.dx,
          .channels = slice.channels,
          .addend = slice.x ? nullptr : slice.add,
          .x = slice.x,
          .affine = RowOf(whole.affine, whole.channels, slice, segment),
          .activation = whole.activation,
          .add = slice.x ? slice.add : nullptr,
          .rounds_sums = whole.rounds_sums};
}

void CopyRows(const Kernels& kernels, const Source& source, const RowCopy& copy) {
  if (!source.slices) return kernels.copy_rows(source, copy);
  RowCopy part = copy;
  part.segment = 0;
  part.pad = false;
  ForEachSlice(
      *source.slices, copy.channel, copy.channels, [&](const Slice& slice, int first, int count) {
        const Source from = SliceOf(source, slice, copy.segment);
        // A vector must not straddle two slabs, so any channels before a whole one go by
        // themselves.
        for (const int end = first + count; first < end; first += part.channels) {
          part.channel = first - slice.first_channel;
          part.place = first - copy.channel;
          const int before_vector = RoundUp(part.place, kernels.lanes) - part.place;
          part.channels = before_vector ? std::min(before_vector, end - first) : end - first;
          kernels.copy_rows(from, part);
        }
      });
  if (copy.pad && copy.packing != Packing::kSecondOfPairs) ClearSpareLanes(copy, kernels.lanes);
}

void FinishTile(const Kernels& kernels, const Sink& sink, const Tile& tile) {
  if (!sink.slices) return kernels.finish(sink, tile);
  ForEachSlice(*sink.slices, tile.channel, tile.channels,
               [&](const Slice& slice, int first, int count) {
                 Tile part = tile;
                 part.values += first - tile.channel;
                 part.channel = first - slice.first_channel;
                 part.channels = count;
                 part.segment = 0;
                 if (part.partial.data) part.partial.data += slice.first_channel;
                 kernels.finish(SliceOf(sink, slice, tile.segment), part);
               });
}

}  // namespace jax_fused::cpu
