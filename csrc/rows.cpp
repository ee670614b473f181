// Runs any generated row kernel: cuts the rows into tiles, shares them among threads and sums shared gradients.
#include "rows.h"

#include <pybind11/pybind11.h>

#include <string>

#include "parallel.h"
#include "rows_copy.h"

namespace py = pybind11;

namespace geoattack::rows {
namespace {

enum Mode : char { kDense, kShared, kNumber, kUnused };  // as in kernels/rows/layout.py

// A scalar or a row; a point is one of each. A dense one is columns [first, first + width) of (outer, length, inner).
struct Part {
  Mode mode;
  bool is_row, is_output;
  void* data;
  double number;
  Index length, first, width;
  Index index;   // of its slot or stream
  Index offset;  // of a shared output among the sums

  bool is_head() const { return !is_row && length > 1; }
};

struct Call {
  const Kernel& kernel;
  Index count, width, inner;
  std::vector<Part> parts = {};
  Index slots = 0, streams = 0, sums = 0;
  bool uniform = true;  // no scalar parameter differs from row to row

  void add(char kind, Mode mode, bool is_output, py::handle argument) {
    void* data = mode == kNumber ? nullptr : reinterpret_cast<void*>(argument.cast<std::uintptr_t>());
    const double number = mode == kNumber ? argument.cast<double>() : 0;
    const Index head = kind != 'r', length = head + (kind == 's' ? 0 : width);
    if (kind != 'r') parts.push_back({mode, false, is_output, data, number, length, 0, 1, slots++, sums});
    if (kind != 's')
      parts.push_back({mode, true, is_output, data, number, length, head, width, streams++, sums + head});
    if (is_output && mode == kShared) sums += length;
  }
};

// One thread's scratch memory. It computes in T on tensors of Stored.
template <class T, class Stored>
class Worker {
 public:
  Worker(const Call& call, bool along, Index capacity)
      : call_(call),
        along_(along),
        capacity_(capacity),
        block_(call.width * capacity),
        memory_(call.kernel.signature.slots * capacity + call.kernel.signature.kept * block_ +
                copied_rows() * (capacity + block_)),
        streams_(call.streams) {
    T* free = kept() + call.kernel.signature.kept * block_;
    for (const Part& part : call.parts) {
      if (part.is_row && in_place(part)) {
        streams_[part.index] = {start(part), part.mode == kDense ? part.length : 0};
      } else if (part.is_row) {
        streams_[part.index] = {free + capacity, part.mode == kUnused ? 0 : call.width};  // after a line for a head
        free += capacity + block_;
      }
      if (part.is_output || part.mode == kDense || (part.is_row && along)) continue;
      for (Index j = 0; j < part.width; ++j)  // the same for every tile
        std::fill_n(lanes(part) + j * capacity, capacity, part.mode == kNumber ? T(part.number) : T(start(part)[j]));
    }
  }

  // Rows [first, first + rows). Shared outputs are added to `sums`.
  void run(Index first, Index rows, double* sums) {
    for (const Part& part : call_.parts) {
      if (part.mode != kDense) continue;
      if (part.is_row && along_) streams_[part.index].data = start(part) + first * part.length;
      else if (!part.is_output && is_read(part)) copy<false>(part, first, rows);
    }
    const Tile tile{rows, call_.width, capacity_, memory_, kept(), streams_.data(), has_uniform_};
    has_uniform_ = call_.uniform;
    (along_ ? call_.kernel.along : call_.kernel.across)[sizeof(Stored) == 8](tile);
    for (const Part& part : call_.parts) {
      if (!part.is_output) continue;
      if (part.mode == kShared) accumulate(part, rows, sums + part.offset);
      else if (part.mode == kDense && !(part.is_row && along_)) copy<true>(part, first, rows);
    }
  }

 private:
  bool is_read(const Part& part) const { return part.is_row || !(call_.kernel.signature.unread >> part.index & 1); }
  bool in_place(const Part& part) const {
    return along_ && (part.mode == kDense || (part.mode == kShared && !part.is_output));
  }
  Index copied_rows() const {
    return std::count_if(call_.parts.begin(), call_.parts.end(),
                         [&](const Part& part) { return part.is_row && !in_place(part); });
  }
  T* kept() const { return memory_ + call_.kernel.signature.slots * capacity_; }
  T* lanes(const Part& part) const {
    return part.is_row ? static_cast<T*>(streams_[part.index].data) : memory_ + part.index * capacity_;
  }
  Stored* start(const Part& part) const {
    return static_cast<Stored*>(part.data) + part.first * (part.mode == kDense ? call_.inner : 1);
  }

  template <bool Out>
  void copy(const Part& part, Index first, Index rows) const {
    T* tile = lanes(part);
    if (call_.inner == 1 && part.length > 1) return copy_contiguous<Out>(part, first, rows);
    const Index inner = part.length == 1 ? call_.count : call_.inner;  // rows that lie side by side
    for (Index done = 0, outer = first / inner, within = first % inner; done < rows; ++outer, within = 0) {
      const Index run = std::min(rows - done, inner - within);
      Stored* tensor = start(part) + outer * part.length * inner + within;
      if constexpr (Out) copy_lines(tensor, inner, tile + done, capacity_, part.width, run);
      else copy_lines(tile + done, capacity_, tensor, inner, part.width, run);
      done += run;
      if (within + 2 * run <= inner)  // runs this short and far apart defeat the processor's own prefetcher
        for (Index j = 0; j < part.width; ++j)
          for (Index i = run; i < 2 * run; i += 64 / sizeof(Stored)) __builtin_prefetch(tensor + j * inner + i, Out, 2);
    }
  }

  // A point's head travels with the rest of it, through the spare line before its stream.
  template <bool Out>
  void copy_contiguous(const Part& part, Index first, Index rows) const {
    Stored* tensor = static_cast<Stored*>(part.data) + first * part.length;
    if (part.is_head()) {
      if (!along_) return;
      if constexpr (Out) copy_lines(tensor, part.length, lanes(part), 1, rows, 1);
      else copy_lines(lanes(part), 1, tensor, part.length, rows, 1);
      return;
    }
    const Part* head = part.first ? &part - 1 : nullptr;
    T* tile = lanes(part) - part.first * capacity_;
    if constexpr (Out) {
      if (head) std::copy_n(lanes(*head), rows, tile);
      from_tile(tensor, tile, capacity_, rows, part.length);
    } else {
      to_tile(tile, capacity_, tensor, rows, part.length, head && !is_read(*head), first + rows < call_.count);
      if (head && is_read(*head)) std::copy_n(tile, rows, lanes(*head));
    }
  }

  void accumulate(const Part& part, Index rows, double* sums) const {
    if (part.is_row && along_) {
      const Stored* values = static_cast<Stored*>(streams_[part.index].data);
      for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < part.width; ++j) sums[j] += values[i * part.width + j];
      return;
    }
    for (Index j = 0; j < part.width; ++j) {
      const T* values = lanes(part) + j * capacity_;
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (Index i = 0; i < rows; ++i) sum += values[i];
      sums[j] += sum;
    }
  }

  const Call& call_;
  const bool along_;
  const Index capacity_, block_;
  Buffer<T> memory_;
  std::vector<Stream> streams_;
  bool has_uniform_ = false;
};

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class T, class Stored>
void run(const Call& call, int threads) {
  constexpr Index kTileBytes = 24 << 10, kMostChunks = 64;
  const Signature& signature = call.kernel.signature;
  const Index pack = call.kernel.pack_bytes / sizeof(T);
  const bool along = call.inner == 1 && call.width >= (sizeof(T) == 8 ? std::max<Index>(pack, 8) : 2 * pack);
  const Index row_bytes = ((call.streams + signature.kept) * call.width + signature.slots) * sizeof(T);
  const Index capacity = pack * std::clamp<Index>(kTileBytes / (row_bytes * pack), 1, ceil_div(call.count, pack));

  for (const Part& part : call.parts)
    if (part.is_output && part.is_row && part.mode == kDense)
      prefer_huge_pages(part.data, call.count * part.length * sizeof(Stored));

  // Sums are formed chunk by chunk, and the chunks do not depend on the threads: the same bits on any number of them.
  const Index tiles = ceil_div(call.count, capacity), chunks = std::min(tiles, kMostChunks);
  const Index pitch = call.sums ? call.sums + 8 : 0;  // a cache line apart
  std::vector<double> sums(chunks * pitch);
  const Index row_cost = call.width * (call.streams + 4 * signature.kept) + signature.operations / 4;
  parallel_for(chunks, call.count / chunks * row_cost, threads, [&](Index begin, Index end) {
    Worker<T, Stored> worker(call, along, capacity);
    for (Index chunk = begin; chunk < end; ++chunk)
      for (Index tile = tiles * chunk / chunks; tile < tiles * (chunk + 1) / chunks; ++tile)
        worker.run(tile * capacity, std::min(capacity, call.count - tile * capacity), sums.data() + chunk * pitch);
  });
  for (Index chunk = 1; chunk < chunks; ++chunk)
    for (Index j = 0; j < call.sums; ++j) sums[j] += sums[chunk * pitch + j];
  for (const Part& part : call.parts)
    if (part.is_output && part.mode == kShared)
      std::copy_n(sums.data() + part.offset, part.width, static_cast<Stored*>(part.data) + part.first);
}

// `arguments` has an address or a number for each input and then each output, and `modes` a Mode for each.
void launch(std::uintptr_t kernel, const std::string& modes, Index count, Index width, Index inner,
            const py::list& arguments, bool is_double, int threads) {
  Call call{*reinterpret_cast<const Kernel*>(kernel), count, width, inner};
  call.parts.reserve(2 * modes.size());
  const Signature& signature = call.kernel.signature;
  std::size_t i = 0;
  for (const char* kind = signature.inputs; *kind; ++kind, ++i) call.add(*kind, Mode(modes.at(i)), false, arguments[i]);
  for (std::size_t k = 0; k < i; ++k) call.uniform &= modes[k] != kDense || !(signature.parameters >> k & 1);
  for (const char* kind = signature.outputs; *kind; ++kind, ++i) call.add(*kind, Mode(modes.at(i)), true, arguments[i]);
  py::gil_scoped_release release;
  if (is_double) run<double, double>(call, threads);
  else if (signature.float64) run<double, float>(call, threads);
  else run<float, float>(call, threads);
}

}  // namespace
}  // namespace geoattack::rows

namespace geoattack {
void bind_rows(py::module_& module) { module.def("rows", &rows::launch); }
}  // namespace geoattack
