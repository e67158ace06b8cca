// 128-bit vectors as the compiler provides them: NEON on Arm, SSE2 on older x86.
#define LANES 4

#ifdef __aarch64__
#include <arm_neon.h>
#define REGISTERS 32
#define FMA(a, b, c) vfmaq_f32(c, a, b)
#define WIDEN_F16(p) vcvt_f32_f16(({ float16x4_t h_; memcpy(&h_, p, sizeof h_); h_; }))
#define PINNED(v) ({ __auto_type held_ = v; __asm__ volatile("" : "+w"(held_)); held_; })
#define LOOK_UP(table, indices) vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(indices))
#else
#define REGISTERS 16
#endif
