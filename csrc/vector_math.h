// Pack, the number type of the generated row kernels, with exp, expm1, log and log1p good to a few ulp.
#pragma once

#include <limits>
#include <utility>

#include "simd.h"

#define PACK_INLINE [[gnu::always_inline]] inline

namespace geoattack::rows {

template <class V, class From, int... Lane>
PACK_INLINE V widen(const From* from, std::integer_sequence<int, Lane...>) {
  return V{from[Lane]...};  // GCC makes one instruction of this, but several of __builtin_convertvector
}

template <class To, int Lanes, class From>
PACK_INLINE Vector<To, Lanes> load_as(const From* from) {
  using V = Vector<To, Lanes>;
  if constexpr (sizeof(To) > sizeof(From)) return widen<V>(from, std::make_integer_sequence<int, Lanes>{});
  else return __builtin_convertvector(load<Vector<From, Lanes>>(from), V);
}

// Two registers, so that one's arithmetic fills the other's latency. A comparison gives all bits set or none.
template <class T>
struct Pack {
  using V = Vector<T>;
  using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  using Bits = Vector<Word>;
  static constexpr int kSize = 2 * kLanes<T>;

  V low, high;

  PACK_INLINE Pack(V low, V high) : low(low), high(high) {}
  PACK_INLINE Pack(T x) : low(x - V{}), high(low) {}

  template <class Stored>
  PACK_INLINE static Pack read(const Stored* from) {
    return {load_as<T, kLanes<T>>(from), load_as<T, kLanes<T>>(from + kLanes<T>)};
  }
  template <class Stored>
  PACK_INLINE void write(Stored* to) const {
    store(to, __builtin_convertvector(low, Vector<Stored, kLanes<T>>));
    store(to + kLanes<T>, __builtin_convertvector(high, Vector<Stored, kLanes<T>>));
  }

#define PACK_OPERATOR(op, As)                                           \
  PACK_INLINE friend Pack operator op(const Pack& a, const Pack& b) {   \
    return {V(As(a.low) op As(b.low)), V(As(a.high) op As(b.high))};    \
  }
  PACK_OPERATOR(+, V)
  PACK_OPERATOR(-, V)
  PACK_OPERATOR(*, V)
  PACK_OPERATOR(/, V)
  PACK_OPERATOR(<, V)
  PACK_OPERATOR(<=, V)
  PACK_OPERATOR(==, V)
  PACK_OPERATOR(&, Bits)
  PACK_OPERATOR(|, Bits)
#undef PACK_OPERATOR
  PACK_INLINE Pack operator-() const { return {-low, -high}; }
  PACK_INLINE Pack operator~() const { return {V(~Bits(low)), V(~Bits(high))}; }
  PACK_INLINE Pack operator<<(int n) const { return {V(Bits(low) << n), V(Bits(high) << n)}; }
  PACK_INLINE Pack operator>>(int n) const { return {V(Bits(low) >> n), V(Bits(high) >> n)}; }

  PACK_INLINE friend Pack where(const Pack& mask, const Pack& a, const Pack& b) { return (mask & a) | (~mask & b); }
  PACK_INLINE friend Pack abs(const Pack& x) { return x & ~Pack(T(-0.0)); }
  PACK_INLINE friend Pack sqrt(const Pack& x) { return {vsqrt(x.low), vsqrt(x.high)}; }
};

template <class T, int... Lane>
PACK_INLINE T sum_lanes(Vector<T, 2 * sizeof...(Lane)> v, std::integer_sequence<int, Lane...>) {
  constexpr int half = sizeof...(Lane);
  using Half = Vector<T, half>;
  if constexpr (half == 1) return v[0] + v[1];
  else return sum_lanes<T>(Half{v[Lane]...} + Half{v[half + Lane]...}, std::make_integer_sequence<int, half / 2>{});
}

template <class T>
struct Format : std::numeric_limits<T> {
  static constexpr bool kDouble = sizeof(T) == 8;
  static constexpr int kMantissa = kDouble ? 52 : 23, kBias = kDouble ? 1023 : 127;
  static constexpr T kUnit = T(std::uint64_t(1) << kMantissa);  // from here up, the low bits count whole numbers
  // ln 2 in two parts, the first so short that its product with any exponent is exact.
  static constexpr T kLn2High = kDouble ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  static constexpr T kLn2Low = kDouble ? 0x1.a39ef35793c76p-33 : 0x1.7f7d1cp-20;
};

template <class T>
PACK_INLINE Pack<T> nearest(const Pack<T>& x) {
  constexpr T shift = T(1.5) * Format<T>::kUnit;
  return (x + shift) - shift;
}

template <class T>
PACK_INLINE Pack<T> power_of_two(const Pack<T>& n) {
  return (n + (Format<T>::kUnit + Format<T>::kBias)) << Format<T>::kMantissa;
}

template <class T>
PACK_INLINE Pack<T> clamp(const Pack<T>& x, T least, T most) {  // keeps NaN
  const auto one = [&](Vector<T> v) {
    v = v < least ? least - Vector<T>{} : v;
    return v > most ? most - Vector<T>{} : v;
  };
  return {one(x.low), one(x.high)};
}

// The sum of coefficient(First + k Step) x^k for k < Count, as a tree: Horner's scheme is one long chain.
template <double (*coefficient)(int), int Count, int First = 0, int Step = 1, class T>
PACK_INLINE Pack<T> polynomial(const Pack<T>& x) {
  if constexpr (Count == 1) {
    constexpr T constant = T(coefficient(First));
    return constant;
  } else {
    const Pack<T> even = polynomial<coefficient, (Count + 1) / 2, First, 2 * Step>(x * x);
    return even + x * polynomial<coefficient, Count / 2, First + Step, 2 * Step>(x * x);
  }
}

constexpr double exp_coefficient(int k) { return k < 0 ? 1 : exp_coefficient(k - 1) / (k + 2); }  // 1 / (k + 2)!
constexpr double atanh_coefficient(int k) { return 2.0 / (2 * k + 3); }

// e^r - 1 for r = x - n ln 2, which is at most ln 2 / 2 in size.
template <class T>
PACK_INLINE Pack<T> reduced_expm1(const Pack<T>& x, const Pack<T>& n) {
  const Pack<T> r = (x - n * Format<T>::kLn2High) - n * Format<T>::kLn2Low;
  return r + r * r * polynomial<exp_coefficient, Format<T>::kDouble ? 12 : 6>(r);
}

template <class T>
PACK_INLINE Pack<T> exp(const Pack<T>& x) {
  constexpr T limit = Format<T>::kDouble ? 750 : 105;
  const Pack<T> bounded = clamp(x, -limit, limit), n = nearest(bounded * T(M_LOG2E)), half = nearest(n * T(0.5));
  // Two factors reach both the subnormal numbers and infinity.
  return (reduced_expm1(bounded, n) + T(1)) * power_of_two(half) * power_of_two(n - half);
}

template <class T>
PACK_INLINE Pack<T> expm1(const Pack<T>& x) {
  const Pack<T> bounded = clamp(x, T(-40), T(Format<T>::kDouble ? 710 : 89)), n = nearest(bounded * T(M_LOG2E));
  const Pack<T> half_power = power_of_two(n - T(1));  // 2^n itself may overflow where the result does not
  return (half_power * reduced_expm1(bounded, n) + (half_power - T(0.5))) * T(2);
}

// log(u) for a u that is not subnormal. Near 1 it uses `excess`, which is u - 1 before u was rounded.
template <class T>
PACK_INLINE Pack<T> normal_log(const Pack<T>& u, const Pack<T>& excess) {
  using F = Format<T>;
  using P = Pack<T>;
  // u = (1 + f) 2^e with 1 + f between √½ and √2.
  const P mantissa = (u & ~P(F::infinity())) | P(1), large = P(T(M_SQRT2)) < mantissa;
  const P e = ((u >> F::kMantissa) | P(F::kUnit)) - (F::kUnit + F::kBias) + (large & P(1));
  const P f = where(e == P(0), excess, mantissa - (large & (mantissa * T(0.5))) - T(1));
  const P s = f / (f + T(2)), z = s * s;  // log(1 + f) = 2 atanh s, and 2s = f - sf
  const P tail = z * polynomial<atanh_coefficient, F::kDouble ? 10 : 4>(z);
  const P result = e * F::kLn2High + (f - (s * (f - tail) - e * F::kLn2Low));
  const P special = where(u == P(0), P(-F::infinity()), u | (u < P(0)));  // all bits set is a NaN
  return where((P(0) < u) & (u < P(F::infinity())), result, special);
}

template <class T>
PACK_INLINE Pack<T> log(const Pack<T>& x) {
  const Pack<T> tiny = x < Format<T>::min(), u = where(tiny, x * Format<T>::kUnit, x);
  return normal_log(u, u - T(1)) - (tiny & Pack<T>(T(Format<T>::kMantissa * M_LN2)));
}

template <class T>
PACK_INLINE Pack<T> log1p(const Pack<T>& x) {
  return normal_log(x + T(1), x);
}

}  // namespace geoattack::rows
