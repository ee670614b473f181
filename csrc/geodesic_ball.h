// Projection on a geodesic ball, and the step of Riemannian PGD. kernels/torch_ops/spd.py defines both.
#pragma once

#include "spd.h"

namespace geoattack {

// Turns a decomposed matrix into the root of its projection on the geodesic ball round the identity.
template <class T>
class BallProjector {
  using Pack = rows::Pack<T>;

 public:
  explicit BallProjector(int n) : size_(round_up(n, Pack::kSize)), scales_(size_) {}

  void operator()(const T* values, T radius, Matrix<T>& vectors) {
    const int n = vectors.n;
    T* scales = scales_;
    const T floor = values[n - 1] * std::numeric_limits<T>::epsilon();
    for (int i = 0; i < n; ++i) scales[i] = std::max(values[i], floor);
    std::fill(scales + n, scales + size_, T(1));
    Pack squares = T(0);
    for (int i = 0; i < n; i += Pack::kSize) {
      const Pack logs = rows::log(Pack::read(scales + i));
      squares = squares + logs * logs;
      logs.write(scales + i);
    }
    const T distance = std::sqrt(lane_sum<T>(squares.low + squares.high));
    const T power = distance > radius ? radius / distance / 2 : T(0.5);
    for (int i = 0; i < n; i += Pack::kSize) rows::exp(Pack::read(scales + i) * power).write(scales + i);
    vectors.scale_rows(vectors, scales);
  }

 private:
  const int size_;
  Buffer<T> scales_;
};

// Scales w to Frobenius norm `length`, or to zero if it is zero or not finite.
template <class T>
void rescale(Matrix<T>& w, T length) {
  // A subnormal peak has no reciprocal.
  const T inverse = 1 / std::max(w.peak(), std::numeric_limits<T>::min());
  w.map([=](auto v) { return v * inverse; }, w);  // so that its squares cannot overflow
  const T factor = length / std::sqrt(w.sum_of_squares());
  w.map([=](auto v) { return std::isfinite(factor) ? v * factor : decltype(v){}; }, w);
}

// result = exp(length·w/‖w‖), overwriting w. The norm is known, so the series stops exactly where rounding starts.
template <class T>
void exponential(Matrix<T>& w, T length, Matrix<T>& result, Matrix<T>& square, Matrix<T>& scratch) {
  int squarings = 0, degree = 2;
  for (; std::abs(length) > 0.5 && std::isfinite(length); length /= 2) ++squarings;
  rescale(w, length);
  double factorial = 2, norm = std::min(0.5, std::abs(double(length)));
  for (double power = norm * norm * norm; power > factorial * (degree + 1) * std::numeric_limits<T>::epsilon();) {
    factorial *= (degree + 1) * (degree + 2), power *= norm * norm, degree += 2;
  }
  square.multiply_symmetric(w, w);
  scratch.map([top = T(1 / factorial)](auto v) { return v * top; }, square);
  for (;; degree -= 2) {  // Horner's rule in w², two terms at a time
    factorial /= degree;
    result.map([odd = T(1 / factorial)](auto higher, auto v) { return higher + v * odd; }, scratch, w);
    factorial /= degree - 1;
    result.add_to_diagonal(T(1 / factorial));
    if (degree == 2) break;
    scratch.multiply_symmetric(square, result);
  }
  for (; squarings > 0; --squarings) {
    scratch.multiply_symmetric(result, result);
    result.map([](auto v) { return v; }, scratch);
  }
}

template <class T>
void rpgd_step(Index batch, int n, int threads, const T* roots, const T* factors, const T* gradient, const T* size,
               const T* radius, T* new_roots, T* points) {
  const Index area = Index(n) * n;
  decompose<T>(batch, n, threads, true, [=](const Share<T>& share) {
    BallProjector<T> projector(n);
    BasisChange<T> frame(n, share.threads);
    Matrix<T> a(n, share.threads), b(n, share.threads), c(n, share.threads);
    const auto step = [&](Index i, int, Matrix<T>& moved) {
      a.read(roots + i * area);
      b.read(factors + i * area);
      frame.rows.multiply(a, b);
      frame.enter(gradient + i * area);
      frame.inner.mirror();
      exponential(frame.inner, size[i], b, c, frame.rows);
      c.multiply(b, a);
      moved.multiply_transposed(a, c, kLowerResult);
    };
    const auto pull_back = [&](Index i, int, const T* values, Matrix<T>& root) {
      projector(values, radius[i], root);
      root.write(new_roots + i * area);
      a.read(factors + i * area);
      b.multiply(root, a);
      a.multiply_transposed_symmetric(b, b);
      a.write(points + i * area);
    };
    share.run(-1, step, pull_back);
  });
}

}  // namespace geoattack
