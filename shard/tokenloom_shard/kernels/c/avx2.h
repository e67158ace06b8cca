// What all CPUs with AVX2 have.
#include <immintrin.h>

#define LANES 8
#define REGISTERS 16
#define FMA _mm256_fmadd_ps
#define TILE_FMA(a, b, c) IN_ORDER("vfmadd231ps", a, b, c)
#define MAXIMUM _mm256_max_ps
#define REACHES(v, least) _mm256_movemask_ps((__m256)((v) >= (least)))
#define WIDEN_F16(p) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p)))
#define NARROW_F16(p, v) _mm_storeu_si128((__m128i *)(p), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#define BYTES_TO_INTS(p) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(p)))
#define BYTES_TO_SHORTS(p) _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(p)))
#define PINNED(v) ({ __auto_type held_ = v; __asm__ volatile("" : "+x"(held_)); held_; })
#define LOOK_UP(table, indices) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(indices))
