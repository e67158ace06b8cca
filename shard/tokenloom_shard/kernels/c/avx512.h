// What all AVX-512 CPUs have.
#include <immintrin.h>

#define FMA _mm512_fmadd_ps
#define TILE_FMA(a, b, c) IN_ORDER("vfmadd231ps", a, b, c)
#define MAXIMUM _mm512_max_ps
#define REACHES(v, least) _mm512_cmp_ps_mask(v, splat(least), _CMP_GE_OQ)
#define WIDEN_F16(p) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p)))
#define NARROW_F16(p, v) _mm256_storeu_si256((__m256i *)(p), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#define BYTES_TO_INTS(p) _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(p)))
#define BYTES_TO_SHORTS(p) _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)(p)))
#define LOOK_UP(table, indices) _mm512_shuffle_epi8((__m512i)(table), (__m512i)(indices))
#define PINNED(v) ({ __auto_type held_ = v; __asm__ volatile("" : "+v"(held_)); held_; })
