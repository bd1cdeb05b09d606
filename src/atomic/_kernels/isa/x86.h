// The x86 intrinsics. With ATOMIC_SIMDE they are emulated, which lets tests run them on any CPU.
#pragma once

#ifdef ATOMIC_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#else
#include <immintrin.h>
#endif

#include <math.h>
#include <string.h>

#include "../kernels.h"
#include "target.h"
