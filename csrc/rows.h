// What a generated row kernel sees: a tile of rows, and two ways to walk it. rows.cpp fills and empties the tiles.
#pragma once

#include "vector_math.h"

namespace geoattack::rows {

struct Stream {
  void* data;
  Index stride;  // from one row to the next, when walking along rows
};

struct Tile {
  Index rows, width;
  Index capacity;  // the most rows: a whole number of packs
  void* slots;     // per-row scalars, (slot, capacity)
  void* kept;      // row values that one sweep leaves for the next, width * capacity each
  const Stream* streams;
  bool has_uniform;  // the slots that follow from the parameters alone are still there from the last tile
};

// A sweep's own copy of the streams stays in registers: as far as the compiler knows, any store may change the tile's.
template <int Count>
PACK_INLINE Tile with_streams(Tile tile, Stream (&own)[Count]) {
#pragma GCC unroll 64
  for (int i = 0; i < Count; ++i) own[i] = tile.streams[i];
  tile.streams = own;
  return tile;
}

// A lane for each row. Streams are transposed copies, (width, capacity).
template <class T>
struct Across {
  using Number = T;
  using P = Pack<T>;
  const Tile tile;
  const Index end, step;
  Index row = 0;

  PACK_INLINE explicit Across(const Tile& tile) : tile(tile), end(tile.width * tile.capacity), step(tile.capacity) {}
  template <int Count>
  PACK_INLINE Across(const Tile& tile, Stream (&own)[Count]) : Across(with_streams(tile, own)) {}
  PACK_INLINE bool more() const { return row < tile.rows; }
  PACK_INLINE void next() { row += P::kSize; }
  PACK_INLINE P get(int slot) const { return P::read(static_cast<T*>(tile.slots) + slot * step + row); }
  PACK_INLINE void set(int slot, const P& x) const { x.write(static_cast<T*>(tile.slots) + slot * step + row); }
  template <int Totals>
  PACK_INLINE void set_total(int slot, const P& x) const { set(slot, x); }
  PACK_INLINE T* stream(int i) const { return static_cast<T*>(tile.streams[i].data) + row; }
  PACK_INLINE T* kept(int i) const { return static_cast<T*>(tile.kept) + i * end + row; }
  PACK_INLINE P read(const T* from, Index j) const { return P::read(from + j); }
  PACK_INLINE void write(T* to, Index j, const P& x) const { x.write(to + j); }
  template <int Totals>
  PACK_INLINE void add(P& total, Index, const P& x) const { total = total + x; }
  template <class Body>
  PACK_INLINE void each(const Body& body) const {
    Index j = 0;
    do body(j);
    while ((j += step) < end);
  }
};

// Lanes along one row, in the tensors themselves. A row holds at least one pack, and its last pack is moved back to
// end with it: the elements seen twice are written twice but added once.
template <class T, class Stored>
struct Along {
  using Number = T;
  using P = Pack<T>;
  static constexpr Index step = P::kSize;
  const Tile tile;
  const Index end, last;
  P fresh = P(0);  // the lanes of the last pack that no other has
  Index row = 0;

  struct Last {  // the position of a last pack that overlaps the one before
    Index at;
    PACK_INLINE operator Index() const { return at; }
  };
  static constexpr int kFewTotals = 4;  // so many can have two registers each

  template <int Count>
  PACK_INLINE Along(const Tile& tile, Stream (&own)[Count])
      : tile(with_streams(tile, own)), end(tile.width), last(end - step) {
    static constexpr T kLane[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                  16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    fresh = P(T(step - end % step)) <= P::read(kLane);
  }
  PACK_INLINE bool more() const { return row < tile.rows; }
  PACK_INLINE void next() { ++row; }
  PACK_INLINE T& scalar(int slot) const { return static_cast<T*>(tile.slots)[slot * tile.capacity + row]; }
  PACK_INLINE P get(int slot) const { return scalar(slot); }
  template <int Totals>
  PACK_INLINE void set_total(int slot, const P& x) const {
    const auto lanes = Totals <= kFewTotals ? x.low + x.high : x.low;
    scalar(slot) = sum_lanes<T>(lanes, std::make_integer_sequence<int, kLanes<T> / 2>{});
  }
  PACK_INLINE Stored* stream(int i) const {
    return static_cast<Stored*>(tile.streams[i].data) + row * tile.streams[i].stride;
  }
  PACK_INLINE T* kept(int i) const { return static_cast<T*>(tile.kept) + (i * tile.capacity + row) * end; }
  template <class U>
  PACK_INLINE P read(const U* from, Index j) const { return P::read(from + j); }
  template <class U>
  PACK_INLINE void write(U* to, Index j, const P& x) const { x.write(to + j); }
  template <int Totals>
  PACK_INLINE void add(P& total, Index, const P& x) const {
    if constexpr (Totals <= kFewTotals) total = total + x;
    else total.low = (total.low + x.low) + x.high;
  }
  template <int Totals>
  PACK_INLINE void add(P& total, Last j, const P& x) const { add<Totals>(total, j.at, x & fresh); }
  template <class Body>
  PACK_INLINE void each(const Body& body) const {
    Index j = 0;
    do body(j);
    while ((j += step) <= last);
    if (j < end) body(Last{last});
  }
};

// Applies a function in place to one slot or one kept value, which has `width` numbers for each row.
template <class T, Pack<T> (*function)(const Pack<T>&)>
[[gnu::noinline]] void map(const Tile& tile, void* blocks, int index, Index width) {
  const Index size = width * tile.capacity;
  T* block = static_cast<T*>(blocks) + index * size;
  for (Index i = 0; i < size; i += Pack<T>::kSize) function(Pack<T>::read(block + i)).write(block + i);
}

struct Signature {
  const char *inputs, *outputs;  // a letter for each operand: scalar, row or point
  bool float64;                  // computes in double whatever is stored
  int slots, kept, operations;
  std::uint64_t unread;      // a bit for each input slot that the kernel ignores
  std::uint64_t parameters;  // a bit for each operand that the uniform slots may depend on
};

struct Kernel {
  using Run = void (*)(const Tile&);
  Signature signature;
  int pack_bytes;
  Run across[2], along[2];  // for stored float and double
};

template <class Code>
constexpr Kernel make_kernel() {
  using ForFloat = std::conditional_t<Code::kSignature.float64, double, float>;
  return {Code::kSignature,
          sizeof(Pack<float>),
          {Code::template run<Across<ForFloat>>, Code::template run<Across<double>>},
          {Code::template run<Along<ForFloat, float>>, Code::template run<Along<double, double>>}};
}

// Python finds a kernel by this name.
#define EXPORT_KERNEL(name, Code) \
  extern "C" __attribute__((visibility("default"))) const Kernel name = make_kernel<Code>()

}  // namespace geoattack::rows
