// A small square matrix, padded to whole registers, and its products.
#pragma once

#include "parallel.h"

namespace geoattack {

// Padding may hold anything: products sum over the n true entries only, so it never reaches a true one.
template <class T>
class Matrix {
  static constexpr int kRows = 4, kChunks = 3;  // twelve sums and four operands fill AVX2's registers
  using V = Vector<T>;

 public:
  const int n, stride;

  explicit Matrix(int n)
      : n(n), stride(round_up(n, std::max(kLanes<T>, kRows)) + (n % 128 ? 0 : kLanes<T>)), data_(Index(stride) * stride) {}

  T* operator[](int i) const { return data_ + Index(i) * stride; }

  void read(const T* from) {
    for (int i = 0; i < n; ++i) std::memcpy((*this)[i], from + Index(i) * n, n * sizeof(T));
  }

  void read_transposed(const T* from, Index from_stride) {
    for (int i = 0; i < n; ++i) {
      T* to = (*this)[i];
      for (int j = 0; j < n; ++j) to[j] = from[j * from_stride + i];
    }
  }

  void write(T* to) const {
    for (int i = 0; i < n; ++i) std::memcpy(to + Index(i) * n, (*this)[i], n * sizeof(T));
  }

  // Writes the symmetric part; `to` may be this matrix's own memory.
  void write_symmetric(T* to, Index to_stride) const {
    for (int i = 0; i < n; ++i)
      for (int j = 0; j <= i; ++j) to[i * to_stride + j] = to[j * to_stride + i] = (*this)[i][j] / 2 + (*this)[j][i] / 2;
  }

  // Sets each register to update(the same register of each source).
  template <class Update, class... Sources>
  void map(const Update& update, const Sources&... sources) {
    T* to = data_;
    for (Index k = 0, size = Index(n) * stride; k < size; k += kLanes<T>) store(to + k, update(load<V>(sources[0] + k)...));
  }

  template <class Scale>
  void scale_rows(const Matrix& source, const Scale* scales) {
    for (int i = 0; i < n; ++i) {
      const T scale = T(scales[i]);
      for (int j = 0; j < n; j += kLanes<T>) store((*this)[i] + j, load<V>(source[i] + j) * scale);
    }
  }

  void add_to_diagonal(T value) {
    for (int i = 0; i < n; ++i) (*this)[i][i] += value;
  }

  void multiply(const Matrix& a, const Matrix& b) { product(a[0], stride, 1, b); }
  void multiply_transposed(const Matrix& a, const Matrix& b) { product(a[0], 1, stride, b); }  // aᵀ·b

 private:
  static int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

  void product(const T* a, Index a_row, Index a_column, const Matrix& b) {
    const int chunks = round_up(n, kLanes<T>) / kLanes<T>;
    int c = 0;
    for (; chunks - c >= kChunks && chunks - c != 4; c += kChunks) panel<kChunks>(a, a_row, a_column, b, c * kLanes<T>);
    for (; chunks - c >= 2; c += 2) panel<2>(a, a_row, a_column, b, c * kLanes<T>);
    if (c < chunks) panel<1>(a, a_row, a_column, b, c * kLanes<T>);
  }

  template <int Chunks>
  void panel(const T* a, Index a_row, Index a_column, const Matrix& b, int column) {
    for (int i = 0; i < n; i += kRows) {
      V sums[kRows][Chunks];
      for (auto& row : sums)
        for (V& sum : row) sum = V{};
      const T *left = a + i * a_row, *right = b[0] + column;
      for (int k = 0; k < n; ++k, left += a_column, right += stride)
        for (int r = 0; r < kRows; ++r)
          for (int c = 0; c < Chunks; ++c) sums[r][c] = madd(left[r * a_row], load<V>(right + c * kLanes<T>), sums[r][c]);
      for (int r = 0; r < kRows; ++r)
        for (int c = 0; c < Chunks; ++c) store((*this)[i + r] + column + c * kLanes<T>, sums[r][c]);
    }
  }

  Buffer<T> data_;
};

}  // namespace geoattack
