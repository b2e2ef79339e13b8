// Where a value between two ops lives: as float32, as a matmul's float16 operand, or both.
//
// Range   An operand holds value / 16, because real models' activations pass float16's 65504.
// Order   In each block of 256 columns, lane t of a quad multiplies columns 64t to 64t + 63, eight
//         (a piece) at a time. Piece p of the four lanes is stored side by side.
// Tiled   Decoding also interleaves eight rows, so that a warp loads 512 consecutive bytes.
//         Otherwise rows follow each other, as cuBLAS needs.
// Padding Columns up to the next multiple of 256 are zero and are never written.
#pragma once

#include "common.cuh"

constexpr float OPERAND_SCALE = 16.0f;

struct Operand {
    u16 *data;
    int pitch;  // Padded columns.
    int tiled;

    DEVICE int piece_stride() const { return tiled ? 256 : 32; }

    DEVICE u16 *row(u32 row) const {
        return data + (tiled ? u64(row / 8) * 8 * pitch + row % 8 * 32 : u64(row) * pitch);
    }

    DEVICE u16 *at(u32 r, u32 column) const {
        const u32 piece = column / 256 * 8 + column % 64 / 8;
        return row(r) + piece * piece_stride() + column % 256 / 64 * 8 + column % 8;
    }
};

// Eight columns of a row, from a multiple of eight on. Those past the row's end are zero.
struct Eight {
    float values[8] = {};

    Eight() = default;
    DEVICE Eight(const float *row, int column, int width) {
        if (!row) return;
        if (u64(row) % 16 == 0 && column + 8 <= width) {
            const float4 a = read<float4>(row + column), b = read<float4>(row + column + 4);
            values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
            values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
        } else {
            UNROLL for (int i = 0; i < 8; ++i)
                values[i] = column + i < width ? row[column + i] : 0.0f;
        }
    }

    DEVICE float &operator[](int i) { return values[i]; }
};

// Either half may be absent.
struct Sink {
    Operand operand;
    float *floats;
    int pitch;

    DEVICE void store(int row, int column, float value) const {
        if (floats) floats[u64(row) * pitch + column] = value;
        if (operand.data) *operand.at(row, column) = to_half(value * (1.0f / OPERAND_SCALE));
    }

    DEVICE void store(int row, int column, int width, Eight &eight) const {
        if (column >= width) return;
        float *target = floats + u64(row) * pitch + column;
        if (width % 8 || u64(target) % 16) {
            UNROLL for (int i = 0; i < 8; ++i)
                if (column + i < width) store(row, column + i, eight[i]);
            return;
        }
        if (floats)
            UNROLL for (int i = 0; i < 8; i += 4)
                write(target + i, make_float4(eight[i], eight[i + 1], eight[i + 2], eight[i + 3]));
        if (!operand.data) return;
        const auto pair = [&](int i) {
            return to_pair(within_half(eight[i] / OPERAND_SCALE),
                           within_half(eight[i + 1] / OPERAND_SCALE));
        };
        write(operand.at(row, column), make_uint4(pair(0), pair(2), pair(4), pair(6)));
    }
};
