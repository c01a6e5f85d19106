// Copies whole records between two arrays.

// Makes `count` moves, from number `first`. A move is a row of `to` and a row of `from`. A row has
// `words` words of `width` bytes: 16, 4 or 1.
KERNEL move_records(GLOBAL uchar *to, GLOBAL const uchar *from, GLOBAL const uint *moves,
                    u64 first, u64 count, u64 words, uint width) {
    for (u64 i = THREAD; i < count * words; i += THREADS) {
        u64 move = i / words, word = i - move * words;
        u64 write = moves[2 * (first + move)] * words + word;
        u64 read = moves[2 * (first + move) + 1] * words + word;
        if (width == 16)
            ((GLOBAL uint4 *)to)[write] = ((GLOBAL const uint4 *)from)[read];
        else if (width == 4)
            ((GLOBAL uint *)to)[write] = ((GLOBAL const uint *)from)[read];
        else
            to[write] = from[read];
    }
}
