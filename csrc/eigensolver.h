// The symmetric eigenproblem: Householder tridiagonalisation, then implicit QR with Wilkinson's shift.
//
// One source runs two ways. With Lanes = kLanes<T>, a register holds the same entry of several matrices, which
// vectorises even the serial rotation chain. With Lanes = 1 it holds neighbouring columns of one matrix, which suits
// large matrices and small batches. Every decision is a mask per lane, so no matrix feels its neighbours.
// Multiply-adds are spelled out, and the compiler forms no others, so a result does not depend on the way taken.
#pragma once

#include <limits>

#include "parallel.h"

namespace geoattack {

// `Precise` is the type in which the tridiagonal matrix is iterated.
template <class T, int Lanes, class Precise = T>
class Eigensolver {
  using Entry = Vector<T, Lanes>;  // one entry of every matrix
  using Chain = Vector<Precise, Lanes>;
  using Chunk = Vector<T>;         // one register of a row
  static constexpr int kColumns = kLanes<T> / Lanes;
  static constexpr T kRoundoff = std::numeric_limits<T>::epsilon() / 2;
  static constexpr T kTinySquare = std::numeric_limits<T>::min() / kRoundoff;
  // Matrices are scaled to this exponent: squares cannot overflow, and underflow only far below rounding.
  static constexpr int kExponent = 30;

 public:
  static constexpr int kMatrices = Lanes;

  explicit Eigensolver(int n)
      : n_(n),
        chunks_((n + kColumns - 1) / kColumns),
        stride_((chunks_ | 1) * kColumns),  // odd, or a column would land in few cache sets
        memory_(Index(2 * n + 3) * stride_),
        tridiagonal_(2 * n),
        a_(memory_),
        z_(a_ + Index(n) * stride_),
        tau_(z_ + Index(n) * stride_),
        work_(tau_ + stride_),
        rank_(work_ + stride_),
        d_(tridiagonal_),
        e_(d_ + n) {}

  // Empties the lanes that a short last group leaves unused.
  void clear() { std::fill_n(a_, Index(n_) * stride_, Entry{}); }

  void set(int matrix, const T* from, Index from_stride) {
    for (int i = 0; i < n_; ++i) {
      T* to = reinterpret_cast<T*>(row(a_, i)) + matrix;
      for (int j = 0; j < n_; ++j) to[j * Lanes] = from[i * from_stride + j];
    }
  }

  // A negative max_skew reads the lower triangle; see eigh in kernels/torch_ops/spd.py.
  void solve(T max_skew, bool with_vectors) {
    symmetrise_and_scale(max_skew);
    tridiagonalise();
    if (with_vectors) accumulate_reflections();
    diagonalise(with_vectors);
    sort_and_unscale();
  }

  void get_values(int matrix, T* to) const {
    for (int i = 0; i < n_; ++i) to[int(lane(rank_[i], matrix))] = lane(d_[i], matrix);
  }

  // Eigenvectors as rows, in the order of get_values.
  void get_vectors(int matrix, T* to, Index to_stride) const {
    const T poison = lane(poison_, matrix);
    for (int i = 0; i < n_; ++i) {
      const T* from = reinterpret_cast<const T*>(row(z_, i)) + matrix;
      T* vector = to + Index(lane(rank_[i], matrix)) * to_stride;
      for (int j = 0; j < n_; ++j) vector[j] = from[j * Lanes] + poison;
    }
  }

 private:
  static Entry all(T value) { return Entry{} + value; }
  Entry* row(Entry* matrix, int i) const { return matrix + Index(i) * stride_; }
  static Chunk chunk(const Entry* row, int c) { return load<Chunk>(row + c * kColumns); }
  static void put(Entry* row, int c, Chunk value) { store(row + c * kColumns, value); }

  void symmetrise_and_scale(T max_skew) {
    Entry peak{}, skew{}, poison{};
    for (int i = 0; i < n_; ++i) {
      Entry row_peak{}, row_skew{}, row_poison{};
      for (int j = 0; j <= i; ++j) {
        Entry& lower = row(a_, i)[j];
        const Entry upper = max_skew < 0 ? lower : row(a_, j)[i];
        row_peak = vmax(row_peak, vmax(vabs(lower), vabs(upper)));
        row_skew = vmax(row_skew, vabs(lower - upper));
        lower = lower == upper ? lower : lower / 2 + upper / 2;
        row_poison += lower - lower;  // zero, or NaN if the entry is not finite
      }
      peak = vmax(peak, row_peak), skew = vmax(skew, row_skew), poison += row_poison;
    }
    poison_ = max_skew < 0 ? poison : (skew > max_skew * peak ? all(NAN) : poison);

    T halves[Lanes];  // the scale is applied as two equal powers of two, since its square may not be a T
    for (int m = 0; m < Lanes; ++m) {
      const T largest = lane(peak, m);
      halves[m] = std::isfinite(largest) && largest > 0 ? std::scalbn(T(1), (kExponent - std::ilogb(largest)) / 2) : 1;
    }
    const Entry half = half_scale_ = load<Entry>(halves);
    const auto sound = poison_ == 0;
    for (int i = 0; i < n_; ++i)
      for (int j = 0; j <= i; ++j) row(a_, j)[i] = row(a_, i)[j] = sound ? row(a_, i)[j] * half * half : Entry{};
  }

  // work_ = Σ weights[i] · matrix[i], over the rows and columns from `first` on.
  void combine_rows(Entry* matrix, const Entry* weights, int first) {
    int c = first / kColumns;
    for (; c + 8 <= chunks_; c += 8) combine_chunks<8>(matrix, weights, first, c);
    if (c + 4 <= chunks_) combine_chunks<4>(matrix, weights, first, c), c += 4;
    if (c + 2 <= chunks_) combine_chunks<2>(matrix, weights, first, c), c += 2;
    if (c < chunks_) combine_chunks<1>(matrix, weights, first, c);
  }

  template <int Count>
  void combine_chunks(Entry* matrix, const Entry* weights, int first, int c) {
    Chunk sums[Count] = {};
    for (int i = first; i < n_; ++i)
      for (int k = 0; k < Count; ++k) sums[k] = madd(weights[i], chunk(row(matrix, i), c + k), sums[k]);
    for (int k = 0; k < Count; ++k) put(work_, c + k, sums[k]);
  }

  // Leaves the diagonal in d_, the off-diagonal in e_, and reflection k, I − tau·v·vᵀ, in tau_[k] and row k of a_.
  void tridiagonalise() {
    const int n = n_, chunks = chunks_;
    Entry* const w = work_;
    for (int k = 0; k + 2 < n; ++k) {
      Entry* const v = row(a_, k);
      const int first = k + 1, first_chunk = first / kColumns;
      const Entry head = v[first];
      Entry tail{};
      for (int j = first + 1; j < n; ++j) tail = madd(v[j], v[j], tail);
      const auto needed = tail > kTinySquare;
      const Entry length = vsqrt(head * head + tail), beta = head < 0 ? length : -length;
      const Entry tau = tau_[k] = needed ? (beta - head) / beta : Entry{};
      const Entry inverse = needed ? 1 / (head - beta) : Entry{};
      d_[k] = v[k];
      e_[k] = needed ? beta : head;
      for (int j = first_chunk * kColumns; j < first; ++j) v[j] = Entry{};
      v[first] = all(1);
      for (int j = first + 1; j < n; ++j) v[j] *= inverse;

      combine_rows(a_, v, first);
      Entry quadratic{};
      for (int j = first; j < n; ++j) quadratic = madd(w[j], v[j], quadratic);
      const Entry correction = quadratic * tau / 2;
      for (int c = first_chunk; c < chunks; ++c) put(w, c, madd(-correction, chunk(v, c), chunk(w, c)) * tau);
      for (int j = first_chunk * kColumns; j < first; ++j) w[j] = Entry{};
      for (int i = first; i < n; ++i) {
        Entry* const target = row(a_, i);
        const Entry vi = -v[i], wi = -w[i];
        for (int c = first_chunk; c < chunks; ++c)
          put(target, c, madd(wi, chunk(v, c), madd(vi, chunk(w, c), chunk(target, c))));
      }
    }
    if (n > 1) d_[n - 2] = row(a_, n - 2)[n - 2], e_[n - 2] = row(a_, n - 2)[n - 1];
    d_[n - 1] = row(a_, n - 1)[n - 1];
  }

  // z_ = the transposed product of the reflections, so that eigenvectors become rows.
  void accumulate_reflections() {
    const int n = n_, chunks = chunks_;
    Entry* const w = work_;
    std::fill_n(z_, Index(n) * stride_, Entry{});
    for (int i = 0; i < n; ++i) row(z_, i)[i] = all(1);
    for (int k = n - 3; k >= 0; --k) {
      const Entry* v = row(a_, k);
      combine_rows(z_, v, k + 1);
      for (int i = k + 1; i < n; ++i) {
        Entry* const target = row(z_, i);
        const Entry weight = -tau_[k] * v[i];
        for (int c = (k + 1) / kColumns; c < chunks; ++c) put(target, c, madd(weight, chunk(w, c), chunk(target, c)));
      }
    }
    for (int i = 0; i < n; ++i)
      for (int j = 0; j < i; ++j) std::swap(row(z_, i)[j], row(z_, j)[i]);
  }

  // Each lane sweeps its own last unreduced block. That deflates at the bottom, where the tridiagonal form of a graded
  // matrix is small: from the other end, the small eigenvalues of real covariances lose a digit.
  void diagonalise(bool with_vectors) {
    Chain* const d = d_;
    Chain* const e = e_;
    int end = n_ - 1;
    for (int sweeps = 0;; ++sweeps) {
      Chain start{}, start_d = d[0], low = all(n_), high{}, top{}, before_last{}, last{}, coupling = all(1), index{};
      for (int i = 0; i < end; ++i) {
        index += 1;
        const auto live = e[i] * e[i] > kRoundoff * kRoundoff * vabs(d[i] * d[i + 1]) + kTinySquare;
        e[i] = live ? e[i] : Chain{};
        low = live ? start : low, high = live ? index : high, top = live ? start_d : top;
        before_last = live ? d[i] : before_last, last = live ? d[i + 1] : last, coupling = live ? e[i] : coupling;
        start = live ? start : index, start_d = live ? start_d : d[i + 1];
      }
      int begin = n_;
      end = 0;
      for (int m = 0; m < Lanes; ++m) begin = std::min(begin, int(lane(low, m))), end = std::max(end, int(lane(high, m)));
      if (end == 0) return;
      if (sweeps == 30 * n_) {  // LAPACK's limit. A matrix that has not converged is NaN, never a wrong number.
        poison_ = high > 0 ? all(NAN) : poison_;
        return;
      }
      const Chain half_gap = (before_last - last) / 2, root = vsqrt(half_gap * half_gap + coupling * coupling);
      const Chain shift = last - coupling * coupling / (half_gap < 0 ? half_gap - root : half_gap + root);
      chase_bulge(begin, end, low, high, top - shift, with_vectors);
    }
  }

  // One QR sweep over rows low..high of each lane; outside them a lane gets the identity rotation.
  void chase_bulge(int begin, int end, Chain low, Chain high, Chain g, bool with_vectors) {
    Chain* const d = d_;
    Chain* const e = e_;
    const int chunks = with_vectors ? chunks_ : 0, stride = stride_;
    Entry* upper = row(z_, begin);
    Chain sine = all(1), cosine = all(1), index = all(begin);
    for (int i = begin; i < end; ++i, index += 1, upper += stride) {
      const auto active = (index >= low) & (index < high);
      const Chain bulge = sine * e[i], b = cosine * e[i], square = madd(g, g, bulge * bulge), length = vsqrt(square);
      const auto rotate = active & (square > kTinySquare);
      const Chain c = rotate ? g / length : all(1), s = rotate ? bulge / length : Chain{};
      if (i > begin) e[i - 1] = (active & (index > low)) ? (rotate ? length : g) : e[i - 1];
      const Chain r = madd(c, b + b, (d[i + 1] - d[i]) * s), moved = s * r;
      d[i] += moved, d[i + 1] -= moved;
      g = active ? madd(c, r, -b) : g;
      e[i] = active ? g : e[i];
      sine = active ? s : sine, cosine = c;
      for (int k = 0; k < chunks; ++k) {
        const Chunk x = chunk(upper, k), y = chunk(upper + stride, k);
        put(upper, k, madd(Entry(c), x, Entry(s) * y));
        put(upper + stride, k, madd(Entry(c), y, Entry(-s) * x));
      }
    }
  }

  void sort_and_unscale() {
    for (int i = 0; i < n_; ++i) {
      Entry below{}, above{};  // the ranks are a permutation whatever d_ holds, since they index the output
      for (int j = 0; j < i; ++j) below += d_[j] <= d_[i] ? all(1) : Entry{};
      for (int j = i + 1; j < n_; ++j) above += d_[j] < d_[i] ? all(1) : Entry{};
      rank_[i] = poison_ == 0 ? below + above : all(i);
    }
    const Entry inverse = 1 / half_scale_;
    for (int i = 0; i < n_; ++i) d_[i] = d_[i] * inverse * inverse + poison_;
  }

  const int n_, chunks_, stride_;
  Buffer<Entry> memory_;
  Buffer<Chain> tridiagonal_;
  Entry *const a_, *const z_, *const tau_, *const work_, *const rank_;
  Chain *const d_, *const e_;
  Entry half_scale_{}, poison_{};  // poison_: zero, or NaN for a bad matrix
};

// Decomposes `batch` matrices. Each thread calls job(run). The job sets up its scratch and calls run(fill, drain),
// where fill(index, solver, lane) hands a matrix in and drain(index, solver, lane) takes its result.
template <class T, class Job>
void decompose(Index batch, int n, int threads, T max_skew, bool with_vectors, const Job& job) {
  const auto launch = [&](auto* kind) {
    using Solver = std::remove_pointer_t<decltype(kind)>;
    constexpr int Lanes = Solver::kMatrices;
    const Index groups = (batch + Lanes - 1) / Lanes, cycles = Index(n) * n * (60 + n * Lanes / 4);
    parallel_for(groups, cycles, threads, [&](Index begin, Index end) {
      Solver solver(n);
      job([&](const auto& fill, const auto& drain) {
        for (Index first = begin * Lanes; first < end * Lanes; first += Lanes) {
          const int count = int(std::min<Index>(Lanes, batch - first));
          if (count < Lanes) solver.clear();
          for (int m = 0; m < count; ++m) fill(first + m, solver, m);
          solver.solve(max_skew, with_vectors);
          for (int m = 0; m < count; ++m) drain(first + m, solver, m);
        }
      });
    });
  };
  // Up to this order a register for each entry fits in L2, and the two ways give the same bits. Beyond it, the
  // rounding of hundreds of sweeps would add up to more than LAPACK's error unless they ran in double.
  constexpr int kMaxAcross = 64;
  if (n > kMaxAcross) launch(static_cast<Eigensolver<T, 1, double>*>(nullptr));
  else if (batch < 2 + n / 8) launch(static_cast<Eigensolver<T, 1>*>(nullptr));
  else launch(static_cast<Eigensolver<T, kLanes<T>>*>(nullptr));
}

}  // namespace geoattack
