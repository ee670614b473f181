// The SPD primitives on contiguous (batch, n, n) buffers. kernels/torch_ops/spd.py defines what each computes.
#pragma once

#include "eigensolver.h"
#include "matrix.h"

namespace geoattack {

// `vectors` may be null. Eigenvectors are written as rows, which is torch's own column-major result.
template <class T>
void eigh(Index batch, int n, int threads, const T* x, T* values, T* vectors, double max_skew) {
  const Index area = Index(n) * n;
  const auto fill = [=](Index i, auto& solver, int m) { solver.set(m, x + i * area, n); };
  const auto drain = [=](Index i, auto& solver, int m) {
    solver.get_values(m, values + i * n);
    if (vectors) solver.get_vectors(m, vectors + i * area, n);
  };
  decompose<T>(batch, n, threads, T(max_skew), vectors, [&](auto&& run) { run(fill, drain); });
}

template <class T>
void compose(Index batch, int n, int threads, const T* vectors, const double* mapped, T* out) {
  const Index area = Index(n) * n;
  parallel_for(batch, area * (4 + n / 8), threads, [=](Index begin, Index end) {
    Matrix<T> rows(n), scaled(n), result(n);
    for (Index i = begin; i < end; ++i) {
      rows.read(vectors + i * area);
      scaled.scale_rows(rows, mapped + i * n);
      result.multiply_transposed(rows, scaled);
      scaled.symmetric_part(result);
      scaled.write(out + i * area);
    }
  });
}

template <class T>
void compose_backward(Index batch, int n, int threads, const T* vectors, const double* values, const double* mapped,
                      const double* slopes, const T* gradient, T* out, double close) {
  const Index area = Index(n) * n;
  parallel_for(batch, area * (8 + n / 2), threads, [=](Index begin, Index end) {
    Matrix<T> rows(n), columns(n), m(n), half(n);
    for (Index i = begin; i < end; ++i) {
      rows.read(vectors + i * area);
      columns.transpose(rows);
      m.read(gradient + i * area);
      half.multiply(m, columns);
      m.multiply(rows, half);
      const double *x = values + i * n, *f = mapped + i * n, *slope = slopes + i * n;
      for (int r = 0; r < n; ++r) {
        T* row = m[r];
#pragma omp simd
        for (int c = 0; c < n; ++c) {
          const double gap = x[r] - x[c], rise = f[r] - f[c];
          const bool flat = (std::abs(rise) <= close * (std::abs(f[r]) + std::abs(f[c]))) &
                            (std::abs(slope[r] - slope[c]) <= close * (std::abs(slope[r]) + std::abs(slope[c])));
          const double mean = (slope[r] + slope[c]) / 2, quotient = rise / gap;
          row[c] *= T((flat | (gap == 0)) ? mean : quotient);
        }
      }
      half.multiply(m, rows);
      m.multiply_transposed(rows, half);
      half.symmetric_part(m);
      half.write(out + i * area);
    }
  });
}

// wᵀ·x·w for one w of n × k.
template <class T>
void congruence(Index batch, int n, int threads, const T* x, const T* w, int k, T* out) {
  const int order = std::max(n, k);
  parallel_for(batch, Index(order) * order * (2 + order / 4), threads, [=](Index begin, Index end) {
    Matrix<T> weight(order), padded(order), half(order), result(order);  // zero beyond what is read
    weight.read(w, n, k);
    for (Index i = begin; i < end; ++i) {
      padded.read(x + i * n * n, n, n);
      half.multiply(padded, weight);
      result.multiply_transposed(weight, half);
      result.write(out + i * k * k, k);
    }
  });
}

// Turns a decomposed matrix into the root of its projection on the geodesic ball round the identity.
template <class T>
class BallProjector {
 public:
  explicit BallProjector(int n) : scales_(n) {}

  template <class Solver>
  void operator()(const Solver& solver, int matrix, T radius, Matrix<T>& root) {
    const int n = root.n;
    T* scales = scales_;
    solver.get_values(matrix, scales);
    const T floor = scales[n - 1] * std::numeric_limits<T>::epsilon();
    T square = 0;
    for (int i = 0; i < n; ++i) {
      scales[i] = std::log(std::max(scales[i], floor));
      square += scales[i] * scales[i];
    }
    const T distance = std::sqrt(square), power = distance > radius ? radius / distance / 2 : T(0.5);
    for (int i = 0; i < n; ++i) scales[i] = std::exp(scales[i] * power);
    solver.get_vectors(matrix, root[0], root.stride);
    root.scale_rows(root, scales);
  }

 private:
  Buffer<T> scales_;
};

template <class T>
void project(Index batch, int n, int threads, const T* s, const T* radius, T* out) {
  const Index area = Index(n) * n;
  decompose<T>(batch, n, threads, -1, true, [=](auto&& run) {
    BallProjector<T> projector(n);
    Matrix<T> root(n);
    run([&](Index i, auto& solver, int m) { solver.set(m, s + i * area, n); },
        [&](Index i, auto& solver, int m) {
          projector(solver, m, radius[i], root);
          root.write(out + i * area);
        });
  });
}

// Scales w to Frobenius norm `length`, or to zero if it is zero or not finite.
template <class T>
void rescale(Matrix<T>& w, T length) {
  const int n = w.n;
  T peak = 0, square = 0;
  for (int i = 0; i < n; ++i) {
#pragma omp simd reduction(max : peak)
    for (int j = 0; j <= i; ++j) peak = vmax(peak, std::abs(w[i][j]));
  }
  w.map([=](auto v) { return v / peak; }, w);  // so that its squares cannot overflow
  for (int i = 0; i < n; ++i) {
#pragma omp simd reduction(+ : square)
    for (int j = 0; j < n; ++j) square += w[i][j] * w[i][j];
  }
  const T factor = length / std::sqrt(square);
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
  square.multiply(w, w);
  scratch.map([top = T(1 / factorial)](auto v) { return v * top; }, square);
  for (;; degree -= 2) {  // Horner's rule in w², two terms at a time
    factorial /= degree;
    result.map([odd = T(1 / factorial)](auto higher, auto v) { return higher + v * odd; }, scratch, w);
    factorial /= degree - 1;
    result.add_to_diagonal(T(1 / factorial));
    if (degree == 2) break;
    scratch.multiply(square, result);
  }
  for (; squarings > 0; --squarings) {
    scratch.multiply(result, result);
    result.map([](auto v) { return v; }, scratch);
  }
}

template <class T>
void rpgd_step(Index batch, int n, int threads, const T* roots, const T* factors, const T* gradient, const T* size,
               const T* radius, T* new_roots, T* points) {
  const Index area = Index(n) * n;
  decompose<T>(batch, n, threads, -1, true, [=](auto&& run) {
    BallProjector<T> projector(n);
    Matrix<T> root(n), frame(n), a(n), b(n), c(n);
    const auto find_frame = [&](Index i) {
      a.read(factors + i * area);
      frame.multiply(root, a);
    };
    const auto step = [&](Index i, auto& solver, int m) {
      root.read(roots + i * area);
      find_frame(i);
      a.read(gradient + i * area);
      b.transpose(frame);
      c.multiply(a, b);
      b.multiply(frame, c);
      a.symmetric_part(b);
      exponential(a, size[i], frame, b, c);
      a.multiply(frame, root);
      b.multiply_transposed(root, a);
      solver.set(m, b[0], b.stride);
    };
    const auto pull_back = [&](Index i, auto& solver, int m) {
      projector(solver, m, radius[i], root);
      root.write(new_roots + i * area);
      find_frame(i);
      a.multiply_transposed(frame, frame);  // the same sum on both sides of the diagonal
      a.write(points + i * area);
    };
    run(step, pull_back);
  });
}

}  // namespace geoattack
