// The symmetric eigenproblem: tridiagonal form, then implicit QR for small matrices or divide and conquer for large.
#pragma once

#include <memory>
#include <numeric>

#include "divide.h"
#include "tridiagonal.h"

namespace geoattack {

template <class T>
class Eigensolver {
 public:
  virtual ~Eigensolver() = default;

  // Writes the ascending eigenvalues of the first `count` matrices, n after n. Overwrites each matrix, with its
  // eigenvectors as rows if they are wanted.
  virtual void solve(Matrices<T>& matrices, int count, T max_skew, T* values) = 0;
};

// Implicit QR with Wilkinson's shift, in either of Tridiagonal's two ways.
template <class T, int Lanes>
class QrSolver final : public Eigensolver<T> {
  using Entry = Vector<T, Lanes>;
  using Chunk = Vector<T>;
  static constexpr int kColumns = kLanes<T> / Lanes;
  static constexpr int kSweeps = 4;  // that many are applied to a panel of the eigenvectors while it is in L1
  static constexpr int kPanel = 5;   // two rows of it and two rotations fill AVX2's registers

 public:
  QrSolver(int n, bool with_vectors)
      : n_(n),
        with_vectors_(with_vectors),
        form_(n),
        memory_(Index(1 + 2 * kSweeps + (with_vectors ? n : 0)) * form_.stride + kLanes<T>) {}

  void solve(Matrices<T>& matrices, int count, T max_skew, T* values) override {
    form_.reduce(matrices, count, max_skew);
    if (with_vectors_) start_vectors();
    diagonalise();
    find_ranks();
    const Entry inverse = 1 / form_.half_scale;
    for (int i = 0; i < n_; ++i) {
      const Entry value = form_.d[i] * inverse * inverse + form_.poison;
      for (int m = 0; m < count; ++m) values[m * n_ + int(lane(rank_[i], m))] = lane(value, m);
    }
    if (with_vectors_) write_vectors(matrices, count);
  }

 private:
  static Entry all(T value) { return Entry{} + value; }
  Entry* row(int i) const { return z_ + Index(i) * form_.stride; }

  // z_ = the transposed product of the reflections, so that eigenvectors become rows.
  void start_vectors() {
    std::fill_n(z_, Index(n_) * form_.stride, Entry{});
    for (int i = 0; i < n_; ++i) row(i)[i] = all(1);
    if constexpr (Lanes > 1) {
      form_.reflect(z_, 1, form_.stride, 0, n_, true);
    } else {
      form_.reflect(z_, form_.stride, kColumns, 0, form_.chunks, true);
      for (int i = 0; i < n_; ++i)
        for (int j = 0; j < i; ++j) std::swap(row(i)[j], row(j)[i]);
    }
  }

  // Each lane sweeps its own last unreduced block. That deflates at the bottom, where the tridiagonal form of a graded
  // matrix is small: from the other end, the small eigenvalues of real covariances lose a digit.
  [[gnu::noinline]] void diagonalise() {
    Entry *const d = form_.d, *const e = form_.e;
    int end = n_ - 1;
    for (int sweeps = 0;; ++sweeps) {
      Entry start{}, start_d = d[0], low = all(n_), high{}, top{}, before_last{}, last{}, coupling = all(1), index{};
      for (int i = 0; i < end; ++i) {
        index += 1;
        const Entry product = d[i] * d[i + 1];
        const auto live = e[i] * e[i] > madd(kRoundoff<T> * kRoundoff<T>, vmax(product, -product), all(kTinySquare<T>));
        e[i] = live ? e[i] : Entry{};
        low = live ? start : low, high = live ? index : high, top = live ? start_d : top;
        before_last = live ? d[i] : before_last, last = live ? d[i + 1] : last, coupling = live ? e[i] : coupling;
        start = live ? start : index, start_d = live ? start_d : d[i + 1];
      }
      int begin = n_;
      end = 0;
      for (int m = 0; m < Lanes; ++m)
        begin = std::min(begin, int(lane(low, m))), end = std::max(end, int(lane(high, m)));
      if (end == 0) break;
      if (sweeps == 30 * n_) {  // LAPACK's limit. A matrix that has not converged is NaN, never a wrong number.
        form_.poison = high > 0 ? all(NAN) : form_.poison;
        break;
      }
      const Entry half_gap = (before_last - last) / 2, root = vsqrt(half_gap * half_gap + coupling * coupling);
      const Entry shift = last - coupling * coupling / (half_gap < 0 ? half_gap - root : half_gap + root);
      chase_bulge(begin, end, low, high, top - shift);
      if (with_vectors_) spans_[pending_++] = {begin, end};
      if (pending_ == kSweeps) rotate_vectors();
    }
    if (pending_) rotate_vectors();
  }

  // One QR sweep over rows low..high of each lane; outside them a lane gets the identity rotation. Its time is the
  // latency from one g and sine to the next, so the next g does not wait for the square root.
  void chase_bulge(int begin, int end, Entry low, Entry high, Entry g) {
    Entry *const d = form_.d, *const e = form_.e, *const rotations = rotations_ + 2 * pending_ * n_;
    Entry sine = all(1), cosine = all(1), index = all(begin), upper = d[begin], above = begin ? e[begin - 1] : Entry{};
    for (int i = begin; i < end; ++i, index += 1) {
      const auto active = (index >= low) & (index < high);
      const Entry bulge = sine * e[i], b = cosine * e[i], square = madd(bulge, bulge, g * g), length = vsqrt(square);
      const auto rotate = active & (square > kTinySquare<T>);
      const Entry gap = d[i + 1] - upper, turned = madd(g / square, madd(gap, bulge, (b + b) * g), -b);
      const Entry s = rotate ? flip(bulge, g) / length : Entry{}, c = rotate ? flip(g, g) / length : all(1);
      if (i) e[i - 1] = (rotate & (index > low)) ? flip(length, g) : above;
      const Entry moved = s * madd(gap, s, (b + b) * c);
      d[i] = upper + moved, upper = d[i + 1] - moved;
      g = rotate ? turned : active ? b : g;
      above = active ? g : e[i];
      sine = active ? s : sine, cosine = c;
      rotations[2 * i] = s, rotations[2 * i + 1] = s / (1 + c);
    }
    d[end] = upper, e[end - 1] = above;
  }

  // x, with its sign changed where that of `by` is negative.
  static Entry flip(Entry x, Entry by) {
    if constexpr (Lanes == 1) {
      return x * std::copysign(T(1), by);
    } else {
      using Bits = decltype(x < by);
      return Entry(Bits(x) ^ (Bits(by) & Bits(-Entry{})));
    }
  }

  [[gnu::noinline]] void rotate_vectors() {
    if (pending_ % 2) spans_[pending_] = {spans_[pending_ - 1].first, spans_[pending_ - 1].first}, ++pending_;
    for (int sweep = 0; sweep < pending_; sweep += 2) {  // identities widen both sweeps of a pair to one span
      const auto [first, second] = std::pair(spans_[sweep], spans_[sweep + 1]);
      const int begin = std::min(first.first, second.first), end = first.second;
      for (int k : {sweep, sweep + 1}) {
        Entry* rotations = rotations_ + 2 * k * n_;
        for (int i = 2 * begin; i < 2 * spans_[k].first; ++i) rotations[i] = Entry{};
        for (int i = 2 * spans_[k].second; i < 2 * end; ++i) rotations[i] = Entry{};
      }
      spans_[sweep] = {begin, end};
    }
    const int chunks = form_.chunks, panels = (chunks + kPanel - 1) / kPanel;
    for (int p = 0; p < panels; ++p)
      for_panels<kPanel>(chunks * p / panels, chunks * (p + 1) / panels,
                         [&](auto width, int c) { rotate_panel<width>(c * kColumns); });
    pending_ = 0;
  }

  // A rotation whose cosine is not negative is three shears: one multiply-add fewer than the plain form.
  static void rotate(Chunk& x, Chunk& y, Entry sine, Entry shear) {
    x = madd(shear, y, x), y = madd(-sine, x, y), x = madd(shear, y, x);
  }

  // Stores are the bottleneck, so two sweeps share a pass, the second one row behind the first.
  template <int Width>
  void rotate_panel(int column) {
    const Index down = form_.stride;
    for (int sweep = 0; sweep < pending_; sweep += 2) {
      const auto [begin, end] = spans_[sweep];
      const Entry *first = rotations_ + 2 * (sweep * n_ + begin), *second = first + 2 * n_;
      Entry* target = row(begin) + column;
      Chunk upper[Width], lower[Width];
#pragma GCC unroll 8
      for (int c = 0; c < Width; ++c) {
        upper[c] = load<Chunk>(target + c * kColumns), lower[c] = load<Chunk>(target + down + c * kColumns);
        rotate(upper[c], lower[c], first[0], first[1]);
      }
      for (int i = begin + 1; i < end; ++i, target += down, first += 2, second += 2) {
        const Entry sine = first[2], shear = first[3], second_sine = second[0], second_shear = second[1];
#pragma GCC unroll 8
        for (int c = 0; c < Width; ++c) {
          Chunk x = upper[c], y = lower[c], z = load<Chunk>(target + 2 * down + c * kColumns);
          rotate(y, z, sine, shear), rotate(x, y, second_sine, second_shear);
          store(target + c * kColumns, x), upper[c] = y, lower[c] = z;
        }
      }
#pragma GCC unroll 8
      for (int c = 0; c < Width; ++c) {
        rotate(upper[c], lower[c], second[0], second[1]);
        store(target + c * kColumns, upper[c]), store(target + down + c * kColumns, lower[c]);
      }
    }
  }

  // The ranks are a permutation whatever the diagonal holds, since they index the output.
  void find_ranks() {
    const Entry* d = form_.d;
    for (int i = 0; i < n_; ++i) {
      std::conditional_t<Lanes == 1, int, decltype(d[0] < d[0])> count{};  // a vector's true is −1
      for (int j = 0; j < i; ++j) count += d[j] <= d[i];
      for (int j = i + 1; j < n_; ++j) count += d[j] < d[i];
      if constexpr (Lanes == 1)
        rank_[i] = form_.poison == 0 ? count : i;
      else
        rank_[i] = form_.poison == 0 ? __builtin_convertvector(-count, Entry) : all(i);
    }
  }

  void write_vectors(Matrices<T>& matrices, int count) {
    const Entry poison = form_.poison;
    for (int i = 0; i < n_; ++i) {
      T* to[Lanes];
      for (int m = 0; m < Lanes; ++m) to[m] = matrices[std::min(m, count - 1)][int(lane(rank_[i], m))];
      for (int j = 0; j < n_; j += kLanes<T>) {
        const Entry* from = row(i) + j;
        const auto put = [&](int m, Chunk v) { store(to[m] + j, v); };
        if constexpr (Lanes > 1)
          transpose_square<T>([=](int k) { return from[k] + poison; }, put);
        else
          put(0, load<Chunk>(from) + poison);
      }
    }
  }

  const int n_;
  const bool with_vectors_;
  Tridiagonal<T, Lanes> form_;
  Buffer<Entry> memory_;
  Entry *const rank_ = memory_, *const rotations_ = rank_ + form_.stride,
               *const z_ = rotations_ + 2 * kSweeps * form_.stride;
  std::pair<int, int> spans_[kSweeps];  // of the sweeps that the eigenvectors have yet to follow
  int pending_ = 0;
};

template <class T>
class DivideSolver final : public Eigensolver<T> {
 public:
  DivideSolver(int n, bool with_vectors, int threads)
      : n_(n), form_(n), divider_(n, with_vectors), tridiagonal_(2 * n), order_(n) {
    if (with_vectors) vectors_.emplace(n, threads);
  }

  void solve(Matrices<T>& matrices, int, T max_skew, T* values) override {
    Matrix<T>& matrix = matrices[0];
    form_.reduce(matrices, 1, max_skew);
    double *const d = tridiagonal_, *const e = d + n_;
    std::copy_n(form_.d, n_, d), std::copy_n(form_.e, n_, e);
    if (form_.poison != 0 || !divider_.solve(n_, d, e, vectors_ ? &*vectors_ : nullptr, matrix)) {
      std::fill_n(values, n_, NAN), std::fill_n(matrix[0], Index(n_) * matrix.stride, NAN);
      return;
    }
    std::iota(order_.begin(), order_.end(), 0);
    std::sort(order_.begin(), order_.end(), [=](int i, int j) { return d[i] < d[j]; });
    for (int i = 0; i < n_; ++i) values[i] = T(d[order_[i]] / form_.half_scale / form_.half_scale);
    if (!vectors_) return;
    Matrix<T>& z = *vectors_;
    for (int i = 0; i < n_; ++i) std::copy_n(z[order_[i]], n_, matrix[i]);
    z.transpose(matrix);
    parallel_for((form_.chunks + 3) / 4, Index(2) * n_ * n_, z.threads, [&](Index begin, Index end) {
      form_.reflect(z[0], z.stride, kLanes<T>, int(4 * begin), std::min(int(4 * end), form_.chunks), false);
    });
    matrix.transpose(z);
  }

 private:
  const int n_;
  Tridiagonal<T, 1> form_;
  DivideAndConquer<T> divider_;
  Buffer<double> tridiagonal_;
  std::vector<int> order_;
  std::optional<Matrix<T>> vectors_;
};

// One thread's share of a batch of eigenproblems.
template <class T>
struct Share {
  Index begin, end;
  int n, lanes, threads;  // `threads` work on each matrix
  Eigensolver<T>& solver;

  // fill(index, lane, matrix) hands a matrix in, and drain(index, lane, eigenvalues, matrix) takes its result.
  template <class Fill, class Drain>
  void run(T max_skew, const Fill& fill, const Drain& drain) const {
    Matrices<T> matrices(lanes, n, threads);
    const Buffer<T> values(Index(lanes) * n);
    for (Index first = begin; first < end; first += lanes) {
      const int count = int(std::min<Index>(lanes, end - first));
      for (int m = 0; m < count; ++m) fill(first + m, m, matrices[m]);
      solver.solve(matrices, count, max_skew, values);
      for (int m = 0; m < count; ++m) drain(first + m, m, values + m * n, matrices[m]);
    }
  }
};

// Up to this order a register for each entry fits in L2, and QR is the faster method. Beyond it, the rounding of
// hundreds of sweeps would also add up to more than LAPACK's error.
constexpr int kMaxQrOrder = 64;

template <class T>
std::unique_ptr<Eigensolver<T>> make_solver(int n, int lanes, bool with_vectors, int threads) {
  if (n > kMaxQrOrder) return std::make_unique<DivideSolver<T>>(n, with_vectors, threads);
  if (lanes == 1) return std::make_unique<QrSolver<T, 1>>(n, with_vectors);
  return std::make_unique<QrSolver<T, kLanes<T>>>(n, with_vectors);
}

// Splits `batch` eigenproblems among threads, each of which calls job(share).
template <class T, class Job>
void decompose(Index batch, int n, int threads, bool with_vectors, const Job& job) {
  const int lanes = n > kMaxQrOrder || batch < 2 + n / 24 ? 1 : kLanes<T>, within = threads_within(batch, threads);
  const Index groups = (batch + lanes - 1) / lanes, cycles = Index(n) * n * (40 + n * lanes / 4);
  parallel_for(groups, cycles, threads, [&](Index begin, Index end) {
    const auto solver = make_solver<T>(n, lanes, with_vectors, within);
    job(Share<T>{begin * lanes, std::min(batch, end * lanes), n, lanes, within, *solver});
  });
}

}  // namespace geoattack
