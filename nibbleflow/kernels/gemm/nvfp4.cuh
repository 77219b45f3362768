// Decodes NVFP4 weights in Humming's layout: [experts, steps of 16 columns, tiles of 64 rows, 32 lanes].
// A lane's four words are its fragments of four MMA operands of 16 rows, which are called parts here.

#include "hopper.cuh"

__device__ __forceinline__ u32 multiply_bf16x2(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

constexpr u32 CODE_BITS = 0x81C081C0u;  // where the codes go in a pair of bf16 values

// Convert two E2M1 codes, 16 bits apart, to bf16 values times 2^-126. The multiplication makes two copies
// of each code: one puts the sign at bit 15, the other the magnitude at bits 6 to 8.
__device__ __forceinline__ u32 low_codes(u32 word) { return ((word & 0x000F000Fu) * 0x1040u) & CODE_BITS; }
__device__ __forceinline__ u32 high_codes(u32 word) { return ((word & 0x00F000F0u) * 0x0104u) & CODE_BITS; }

// Convert two E4M3 scales, in the low bytes of the halves, to bf16 values times 2^119. A weight times its
// scale is then exact, and 2^-7 of its true value.
__device__ __forceinline__ u32 decode_scales(u32 bytes) {
  return multiply_bf16x2(multiply_bf16x2(bytes << 4, 0x7B807B80u), 0x7B007B00u);
}

// The same for two of experts' scales, whose bytes lie where bf16 has its low exponent bits and its mantissa.
__device__ __forceinline__ u32 decode_spread_scales(u32 word, int part) {
  u32 pair;  // with two constants, the compiler would take two instructions
  asm("lop3.b32 %0, %1, 0x0FF00FF0, %2, 0xEA;" : "=r"(pair) : "r"(__funnelshift_r(word, word, part % 2 * 8)), "r"(0x70007000u));
  return pair;
}

constexpr float DECODE_CORRECTION = 128.0f;  // undoes that 2^-7

// Decode the scales of this lane's two rows in one part. `word` has those of two parts.
// Experts' words are SPREAD, as repack_gpu.py describes.
template <bool SPREAD>
__device__ __forceinline__ u32 scales_of(u32 word, int part) {
  return SPREAD ? decode_spread_scales(word, part) : decode_scales(__byte_perm(word, 0, part % 2 ? 0x4342 : 0x4140));
}

// Decode one part's codes, in MMA register order.
template <bool SPREAD>
__device__ __forceinline__ void decode_codes(u32 word, u32 (&operand)[4]) {
  operand[0] = SPREAD ? word & CODE_BITS : low_codes(word);
  operand[1] = SPREAD ? word << 3 & CODE_BITS : low_codes(word >> 8);
  operand[2] = SPREAD ? word << 6 & CODE_BITS : high_codes(word);
  operand[3] = SPREAD ? (word >> 7 & 0x00D800D8u) * 0x0821u & CODE_BITS : high_codes(word >> 8);
}

// Decode one part's weights, which are its codes times their scales.
template <bool SPREAD = false>
__device__ __forceinline__ void decode(u32 word, u32 scale_word, int part, u32 (&operand)[4]) {
  u32 upper, lower;  // each row's scale, in both halves
  asm("{.reg .b16 u, l; mov.b32 {u, l}, %2; mov.b32 %0, {u, u}; mov.b32 %1, {l, l};}"
      : "=r"(upper), "=r"(lower) : "r"(scales_of<SPREAD>(scale_word, part)));
  decode_codes<SPREAD>(word, operand);
#pragma unroll
  for (int i = 0; i < 4; i++) operand[i] = multiply_bf16x2(operand[i], i % 2 ? lower : upper);
}

__device__ __forceinline__ float low_half(u32 pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_half(u32 pair) { return __uint_as_float(pair & 0xFFFF0000u); }

__device__ __forceinline__ u32 silu_and_mul(u32 gates, u32 ups) {
  auto activate = [](float gate, float up) { return gate * fast_reciprocal(1 + fast_exp2(gate * -1.44269504f)) * up; };
  return round_to_bf16x2(activate(low_half(gates), low_half(ups)), activate(high_half(gates), high_half(ups)));
}
