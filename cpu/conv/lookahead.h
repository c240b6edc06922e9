// Listing the memory that a product should prefetch.
#pragma once

#include "cpu/conv/gather.h"
#include "cpu/kernels.h"

namespace jax_fused::cpu {

// Asks for some channels of a box of a tensor of `extent` to be prefetched, if there is room.
void LookAt(Lookahead& lookahead, const Source& tensor, const Sizes& extent, const Box& box,
            int channel, int channels);
void LookAt(Lookahead& lookahead, const Sink& tensor, const Sizes& extent, const Box& box,
            int channel, int channels);

}  // namespace jax_fused::cpu
