// Runs any chain, forward or backward, over some rows of one segment.
//
// The rows are cut into sheets of up to kSheetCells cells, and a cell is a strip. Each step makes
// one pass over a sheet, which stays in L1 with every step's input, so choosing the step is paid
// for once in 32 vectors. Each tensor crosses the memory bus once.
#pragma once

#include "cpu/simd/number.h"
#include "cpu/simd/reductions.h"

namespace jax_fused::cpu {
namespace {

constexpr int kSheetCells = 8;

using CellValues = Strip<kStripRows>;
using SheetValues = CellValues[kSheetCells];
using SheetChannels = Vec[kSheetCells];

struct Cell {
  Offsets<kStripRows> rows;    // Counted from the region's first.
  Offsets<kStripRows> pixels;  // Where those lie in the tensors.
  int real_rows;               // Any others repeat the first, so storing them does no harm.
  int channel, lanes;          // Counted from the region's first channel.
};

// The part of a (pixels, channels) tensor that a chain is run on.
struct Region {
  DType dtype;
  int all_channels;
  int segment, rows, channel, channels;
};

// Moves values between a sheet and the arrays that it covers.
class Sheet {
 public:
  explicit Sheet(const Region& region) : region_(region) {}

  // Calls `body()` for each sheet of the region, where row r is pixel `pixel_of(r)`. Rows form
  // strips as in ForEachStrip, by the whole tensor's width, so no sum depends on its chunks.
  template <typename PixelOf, typename Body>
  void ForEach(PixelOf pixel_of, Body body) {
    const int rows = region_.rows, strips = (rows + kStripRows - 1) / kStripRows;
    const bool wide = HasWideRows(region_.all_channels);
    for (int strip = 0; strip < strips; ++strip) {
      Cell cell = {};
      const int first = wide ? strip : strip * kStripRows;
      for (int i = 0; i < kStripRows; ++i) {
        const int row = first + i * (wide ? strips : 1);
        cell.real_rows += row < rows;
        cell.rows.row[i] = row < rows ? row : first;
        cell.pixels.row[i] = pixel_of(cell.rows.row[i]);
      }
      for (; cell.channel < region_.channels; cell.channel += kLanes) {
        if (count_ == kSheetCells) body(), count_ = 0;
        cell.lanes = Least(kLanes, region_.channels - cell.channel);
        cells_[count_++] = cell;
      }
    }
    if (count_ > 0) body(), count_ = 0;
  }

  DType dtype() const { return region_.dtype; }
  int count() const { return count_; }
  const Cell& operator[](int i) const { return cells_[i]; }

  // An absent tensor reads as zeros.
  [[gnu::flatten, gnu::noinline]] void Read(DType dtype, const void* tensor,
                                            SheetValues& values) const {
    if (!tensor) return void(std::memset(values, 0, count_ * sizeof(CellValues)));
    ForEachCell([&](int i, const Cell& cell, auto lanes) {
      values[i] = Load(dtype, tensor, Starts(cell), cell.channel, lanes);
    });
  }

  [[gnu::flatten, gnu::noinline]] void ReadPerPixel(DType dtype, const void* tensor,
                                                    SheetValues& values) const {
    for (int i = 0; i < count_; ++i) {
      const CellValues firsts = Load(dtype, tensor, cells_[i].pixels, 0, SomeLanes{1});
      values[i] = Map([](Vec v) { return Splat(v[0]); }, firsts);
    }
  }

  [[gnu::flatten, gnu::noinline]] void ReadFlags(const void* tensor, SheetValues& values,
                                                 bool per_pixel) const {
    const uint8_t* const flags = static_cast<const uint8_t*>(tensor);
    ForEachCell([&](int i, const Cell& cell, auto lanes) {
      const auto whole = [&](int64_t start) {
        const Bytes bytes = LoadAs<Bytes>(flags + start + cell.channel, lanes);
        return __builtin_convertvector(Widen(bytes), Vec);
      };
      const auto shared = [&](int64_t pixel) { return Splat(flags[pixel]); };
      values[i] = per_pixel ? Map(shared, cell.pixels) : Map(whole, Starts(cell));
    });
  }

  [[gnu::flatten, gnu::noinline]] void ReadChannels(const float* array,
                                                    SheetChannels& values) const {
    const float* row = array + int64_t{region_.segment} * region_.all_channels + region_.channel;
    ForEachCell(
        [&](int i, const Cell& cell, auto lanes) { values[i] = Load(row + cell.channel, lanes); });
  }

  [[gnu::flatten, gnu::noinline]] void Write(DType dtype, void* tensor,
                                             const SheetValues& values) const {
    ForEachCell([&](int i, const Cell& cell, auto lanes) {
      Store(dtype, tensor, Starts(cell), cell.channel, values[i], lanes);
    });
  }

  [[gnu::flatten, gnu::noinline]] void AddTo(const Partial& partial, int plane,
                                             const SheetValues& terms) const {
    ForEachCell([&](int i, const Cell& cell, auto lanes) {
      Vec sum = terms[i].row[0];
      for (int row = 1; row < cell.real_rows; ++row) sum += terms[i].row[row];
      partial.Add(plane, cell.channel, lanes, sum);
    });
  }

 private:
  template <typename Body>
  void ForEachCell(Body body) const {
    for (int i = 0; i < count_; ++i) {
      const Cell& cell = cells_[i];
      cell.lanes == kLanes ? body(i, cell, AllLanes{}) : body(i, cell, SomeLanes{cell.lanes});
    }
  }

  Offsets<kStripRows> Starts(const Cell& cell) const {
    return OffsetsOf(cell.pixels, region_.channel, region_.all_channels);
  }

  const Region region_;
  Cell cells_[kSheetCells];
  int count_ = 0;
};

// What a step of this kind reads, for a whole sheet.
template <typename Kind>
class StepOperands {
 public:
  StepOperands(const Step& step, const Sheet& sheet) : alpha_(step.alpha), tie_(step.tie) {
    if constexpr (Kind::kTraits.affine) {
      sheet.ReadChannels(step.affine.mean, mean_);
      sheet.ReadChannels(step.affine.scale, scale_);
      sheet.ReadChannels(step.affine.offset, offset_);
    }
    if constexpr (Kind::kTraits.alphas) sheet.ReadChannels(step.alphas, alphas_);
    if constexpr (Kind::kTraits.operand) {
      const DType dtype = Widened(sheet.dtype(), step.wide_operand);
      step.per_pixel ? sheet.ReadPerPixel(dtype, step.operand, operand_)
                     : sheet.Read(dtype, step.operand, operand_);
    }
    if constexpr (Kind::kTraits.flags) sheet.ReadFlags(step.operand, operand_, step.per_pixel);
  }

  StepInputs<Number> At(int cell, int row) const {
    StepInputs<Number> in = {.alpha = alpha_, .tie = tie_};
    if constexpr (Kind::kTraits.affine) {
      in.mean = mean_[cell];
      in.scale = scale_[cell];
      in.offset = offset_[cell];
    }
    if constexpr (Kind::kTraits.alphas) in.alpha = alphas_[cell];
    if constexpr (Kind::kTraits.operand || Kind::kTraits.flags)
      in.operand = operand_[cell].row[row];
    return in;
  }

 private:
  float alpha_;
  Tie tie_;
  SheetChannels mean_, scale_, offset_, alphas_;
  SheetValues operand_;
};

// `to` may be `from`.
[[gnu::flatten, gnu::noinline]] void StepForward(const Step& step, const Sheet& sheet,
                                                 const SheetValues& from, SheetValues& to) {
  Visit(Steps{}, step.kind, [&]<typename Kind>(Kind) {
    const StepOperands<Kind> operands(step, sheet);
    for (int cell = 0, cells = sheet.count(); cell < cells; ++cell) {
      for (int row = 0; row < kStripRows; ++row) {
        to[cell].row[row] = Kind::Value(Number(from[cell].row[row]), operands.At(cell, row)).v;
      }
    }
  });
}

inline void AddTensor(const Sheet& sheet, const void* tensor, SheetValues& values) {
  if (!tensor) return;
  SheetValues terms;
  sheet.Read(sheet.dtype(), tensor, terms);
  for (int i = 0; i < sheet.count(); ++i) values[i] = values[i] + terms[i];
}

// Adds an affine's rounded sums to `plane` and the next. `g` is the gradient of the step's output,
// and `add` is what joins the gradient of its input before that is stored.
[[gnu::flatten, gnu::noinline]] void AddRoundedSums(const Step& step, const Sheet& sheet,
                                                    const SheetValues& input, const SheetValues& g,
                                                    const void* add, const Partial& partial,
                                                    int plane) {
  const bool is_added = step.kind == Steps::kIndexOf<steps::AddAffine>;
  const DType dtype = Widened(sheet.dtype(), step.wide_operand);
  const StepOperands<steps::AddAffine> operands(step, sheet);
  SheetValues unrounded, terms, centred_terms;
  for (int cell = 0; cell < sheet.count(); ++cell)
    unrounded[cell] = g[cell] * operands.At(cell, 0).scale.v;
  if (!is_added) AddTensor(sheet, add, unrounded);
  for (int cell = 0; cell < sheet.count(); ++cell) {
    terms[cell] = AsStored(dtype, g[cell], operands.At(cell, 0).scale.v, unrounded[cell]);
    for (int row = 0; row < kStripRows; ++row) {
      const StepInputs<Number> in = operands.At(cell, row);
      const Number v = is_added ? in.operand : input[cell].row[row];
      centred_terms[cell].row[row] =
          steps::Affine::Reverse(v, Number(terms[cell].row[row]), in).centred_sum.v;
    }
  }
  sheet.AddTo(partial, plane, terms);
  sheet.AddTo(partial, plane + 1, centred_terms);
}

// Takes `g` from the step's output to its input. Its sums, unless they are rounded, go to the
// planes just before `plane`, which moves back over them.
[[gnu::flatten, gnu::noinline]] void StepBackward(const Step& step, const Sheet& sheet,
                                                  const SheetValues& input, SheetValues& g,
                                                  const Partial& partial, int& plane) {
  SheetValues gradient, terms, centred_terms;
  Visit(Steps{}, step.kind, [&]<typename Kind>(Kind) {
    constexpr StepTraits kTraits = Kind::kTraits;
    const StepOperands<Kind> operands(step, sheet);
    for (int cell = 0, cells = sheet.count(); cell < cells; ++cell) {
      for (int row = 0; row < kStripRows; ++row) {
        const StepGradients<Number> out = Kind::Reverse(
            Number(input[cell].row[row]), Number(g[cell].row[row]), operands.At(cell, row));
        g[cell].row[row] = out.input.v;
        if (kTraits.operand) gradient[cell].row[row] = out.operand.v;
        if (kTraits.affine || kTraits.alphas) terms[cell].row[row] = out.sum.v;
        if (kTraits.affine) centred_terms[cell].row[row] = out.centred_sum.v;
      }
    }
  });
  if (step.gradient)
    sheet.Write(Widened(sheet.dtype(), step.wide_operand), step.gradient, gradient);
  if (step.rounds_sums) return;
  if (step.centred_sum) sheet.AddTo(partial, --plane, centred_terms);
  if (step.sum) sheet.AddTo(partial, --plane, terms);
}

inline void RunForward(const Chain& chain, const Sheet& sheet, SheetValues& values) {
  for (int i = 0; i < chain.count; ++i) StepForward(chain.steps[i], sheet, values, values);
}

// Takes `g` backward through chain(x). The caller will then add `add`, which rounded sums allow
// for.
inline void RunBackward(const Chain& chain, const Sheet& sheet, const void* x, const void* add,
                        SheetValues& g, const Partial& partial) {
  if (chain.count == 0) return;
  SheetValues inputs[kMaxSteps];
  sheet.Read(sheet.dtype(), x, inputs[0]);
  for (int i = 1; i < chain.count; ++i) {
    StepForward(chain.steps[i - 1], sheet, inputs[i - 1], inputs[i]);
  }
  for (int i = chain.count - 1, plane = partial.planes(); i >= 0; --i) {
    const Step& step = chain.steps[i];
    if (step.rounds_sums) AddRoundedSums(step, sheet, inputs[i], g, add, partial, plane -= 2);
    StepBackward(step, sheet, inputs[i], g, partial, plane);
  }
}

}  // namespace
}  // namespace jax_fused::cpu
