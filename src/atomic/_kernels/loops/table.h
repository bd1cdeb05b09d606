// Builds every loop from the primitives of the instruction set that includes this file.
#pragma once
#include <math.h>

#include "functions.h"

#include "formats.h"
#include "codebooks.h"
#include "pack.h"
#include "tiles.h"
#include "superblocks.h"
#include "codebook_product.h"
#include "matmul.h"
#include "decode.h"
#include "lora.h"
#include "rowwise.h"
#include "elementwise.h"
#include "logits.h"
#include "attention.h"
#include "glra.h"
#include "recurrences.h"
#include "probes.h"

#include "encoder/matmul.h"
#include "encoder/attention.h"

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
        .lora_down = lora_down,                                                                    \
        .lora_up = lora_up,                                                                        \
        .rmsnorm = rmsnorm,                                                                        \
        .quantize = quantize,                                                                      \
        .quantize_supers = quantize_supers,                                                        \
        .shift = shift,                                                                            \
        .add_bias = add_bias,                                                                      \
        .activate = activate,                                                                      \
        .map = map,                                                                                \
        .dot = dot,                                                                                \
        .add_multiple = add_multiple,                                                              \
        .group_norm = group_norm,                                                                  \
        .recur = recur,                                                                            \
        .convolve = convolve,                                                                      \
        .write_strip = write_strip,                                                                \
        .rotate = rotate,                                                                          \
        .store_kv = store_kv,                                                                      \
        .attend = attend,                                                                          \
        .merge = merge,                                                                            \
        .glra = glra,                                                                              \
        .largest = largest,                                                                        \
        .find_at_least = find_at_least,                                                            \
        .exp_sum = exp_sum,                                                                        \
        .probe_read = probe_read,                                                                  \
        .probe_dots = probe_dots,                                                                  \
        .encoder = ENCODER_KERNELS,                                                                \
        .train_layer = train_layer,                                                                \
    }
