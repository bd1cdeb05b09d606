// Compiles the functions between BEGIN_TARGET and END_TARGET for more than the build's baseline,
// so that no file needs flags of its own.
#pragma once

#define PRAGMA(text) _Pragma(#text)

#if defined(ATOMIC_SIMDE)
#define BEGIN_TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define BEGIN_TARGET(features)                                                                     \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
