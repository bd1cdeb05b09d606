// NEON with `sdot` (Armv8.2 and later). The bits equal those of neon.c, so both are named "neon".
#ifdef __aarch64__
#if defined(__clang__) && __clang_major__ < 16 && !defined(__ARM_FEATURE_DOTPROD)
#define __ARM_FEATURE_DOTPROD 1 // or its arm_neon.h leaves the intrinsics out
#endif
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"
#include "target.h"
#ifdef __clang__
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#include "arm.h"
#include "arm_dot.h"

#include "../loops/table.h"
END_TARGET
const kernels_t kernels_neon_dot = KERNEL_TABLE("neon");
#endif
