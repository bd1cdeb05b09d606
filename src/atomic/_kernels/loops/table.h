// Builds every loop from the primitives of the instruction set that includes this file.
#pragma once
#include <math.h>

#include "functions.h"

#include "formats.h"
#include "pack.h"
#include "matmul.h"
#include "rowwise.h"
#include "logits.h"
#include "attention.h"
#include "glra.h"

#include "training/precision.h"
#include "training/mix.h"
#include "training/recall.h"
#include "training/linear.h"
#include "training/layers.h"

#define KERNEL_TABLE(isa)                                                                          \
    {                                                                                              \
        .name = isa,                                                                               \
        .pack = pack,                                                                              \
        .decode_row = decode_row,                                                                  \
        .multiply = multiply,                                                                      \
        .rmsnorm = rmsnorm,                                                                        \
        .quantize = quantize,                                                                      \
        .shift = shift,                                                                            \
        .add_bias = add_bias,                                                                      \
        .swiglu = swiglu,                                                                          \
        .write_strip = write_strip,                                                                \
        .rotate = rotate,                                                                          \
        .store_kv = store_kv,                                                                      \
        .attend = attend,                                                                          \
        .merge = merge,                                                                            \
        .glra = glra,                                                                              \
        .largest = largest,                                                                        \
        .find_at_least = find_at_least,                                                            \
        .exp_sum = exp_sum,                                                                        \
        .train_layer = train_layer,                                                                \
    }
