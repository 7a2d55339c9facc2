// Products on Intel's matrix unit (AMX), which multiplies only bfloat16 and sums in float32.
//
// A float32 is exactly the sum of three bfloat16 *parts*. So a float32 row, multiplied as three
// rows, loses nothing, and the unit still does it several times as fast as vector instructions.
#pragma once

#include "matmul.h"

#if defined(__AMX_BF16__)
#define HAS_AMX true
#else
#define HAS_AMX false
#endif

#define AMX_ROWS 32  // of a tile
#define AMX_PARTS 3
// A register is always loaded with 16 rows, so this much may be read past a tile's last.
#define AMX_OVERREAD_BYTES 1024

INLINE int64_t amx_parts(int64_t dtype) { return dtype == BFLOAT16 ? 1 : AMX_PARTS; }

// Call it before a thread's share of a job. Other libraries set the registers up their own way.
void amx_configure(void);

// Writes the parts of one row as consecutive rows of `Tile.x`, whose lines are `stride` apart.
void amx_pack_row(Span x, int64_t inputs, Word *to, int64_t stride);

// Fills in the tile's sums, which must have room for AMX_PARTS * AMX_ROWS rows.
void amx_multiply_tile(const Tile *tile, int64_t rows, int64_t parts);
