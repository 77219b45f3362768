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

constexpr float DECODE_CORRECTION = 128.0f;  // undoes that 2^-7

// Decode one part, in MMA register order. `scale_bytes` is the word with this part's two scales.
// Experts' words are SPREAD, as expert_bits_gpu.py describes.
template <bool SPREAD = false>
__device__ __forceinline__ void decode(u32 word, u32 scale_bytes, int part, u32 (&operand)[4]) {
  const u32 scale_pair = decode_scales(__byte_perm(scale_bytes, 0, part % 2 ? 0x4342 : 0x4140));
  u32 upper, lower;  // the scales of this lane's two rows, each in both halves
  asm("{.reg .b16 u, l; mov.b32 {u, l}, %2; mov.b32 %0, {u, u}; mov.b32 %1, {l, l};}"
      : "=r"(upper), "=r"(lower) : "r"(scale_pair));
  operand[0] = multiply_bf16x2(SPREAD ? word & CODE_BITS : low_codes(word), upper);
  operand[1] = multiply_bf16x2(SPREAD ? word << 3 & CODE_BITS : low_codes(word >> 8), lower);
  operand[2] = multiply_bf16x2(SPREAD ? word << 6 & CODE_BITS : high_codes(word), upper);
  operand[3] = multiply_bf16x2(SPREAD ? (word >> 7 & 0x00D800D8u) * 0x0821u & CODE_BITS : high_codes(word >> 8), lower);
}

__device__ __forceinline__ float low_half(u32 pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_half(u32 pair) { return __uint_as_float(pair & 0xFFFF0000u); }

__device__ __forceinline__ u32 silu_and_mul(u32 gates, u32 ups) {
  auto activate = [](float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; };
  return round_to_bf16x2(activate(low_half(gates), low_half(ups)), activate(high_half(gates), high_half(ups)));
}

// Multiply one part by 8 tokens, whose inputs for this lane are `low` and `high`.
__device__ __forceinline__ void mma(float (&acc)[4], const u32 (&operand)[4], u32 low, u32 high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(operand[0]), "r"(operand[1]), "r"(operand[2]), "r"(operand[3]), "r"(low), "r"(high));
}
