/* Finds the levels of `kernels/cpu.py` that this CPU runs, and has its CRC-32C instruction. */

struct level {
    const char *name, *needs;
    int features; /* Each is a bit. */
};

#define HAS(bits, mask) (((bits) & (mask)) == (mask))

#ifdef __x86_64__

#include <cpuid.h>

enum { SSE = 1, AVX2 = 2 | SSE, AVX512 = 4 | AVX2 };
enum { AVX2_VNNI = 8 | AVX2, AVX512_VNNI = 16 | AVX512 };

static const struct level LEVELS[] = {
    {"sse", "SSE4.2", SSE},
    {"avx2", "AVX2", AVX2},
    {"avx2-vnni", "AVX-VNNI", AVX2_VNNI},
    {"avx512", "AVX-512", AVX512},
    {"avx512-vnni", "AVX-512 VNNI", AVX512_VNNI},
};

/* The code may use all of x86-64-v2, -v3 or -v4. The system must also save the wide registers. */
static int cpu_features(void) {
    unsigned unused, basic = 0, extended = 0, newer = 0, newer_c = 0, newest = 0, saved = 0;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    if (!HAS(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT)) return 0;
    if (!HAS(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE)) return SSE;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
    unsigned leaves = 0;
    __get_cpuid_count(7, 0, &leaves, &newer, &newer_c, &unused);
    if (leaves) __get_cpuid_count(7, 1, &newest, &unused, &unused, &unused);
    if (!HAS(saved, 0x6) || !HAS(newer, bit_AVX2 | bit_BMI | bit_BMI2) || !(extended & bit_LZCNT))
        return SSE;
    int features = newest & 1 << 4 ? AVX2_VNNI : AVX2;
    unsigned wide = bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL;
    if (HAS(saved, 0xE0) && HAS(newer, wide)) features |= newer_c & 1 << 11 ? AVX512_VNNI : AVX512;
    return features;
}

static inline uint64_t add_to_crc(uint64_t crc, uint64_t bytes) {
    __asm__("crc32q %1, %0" : "+r"(crc) : "r"(bytes));
    return crc;
}

#else

enum { NEON = 1, DOTPROD = 2 | NEON, I8MM = 4 | DOTPROD };

static const struct level LEVELS[] = {
    {"neon", "NEON and CRC32", NEON},
    {"dotprod", "dot products (FEAT_DotProd)", DOTPROD},
    {"i8mm", "8-bit matrix products (FEAT_I8MM)", I8MM},
};

static int features_from(int has_crc, int has_dotprod, int has_i8mm) {
    return !has_crc ? 0 : !has_dotprod ? NEON : !has_i8mm ? DOTPROD : I8MM;
}

#if defined(_WIN32)
static int cpu_features(void) {
    enum { HAS_CRC32 = 31, HAS_DOTPROD = 43 };
    return features_from(IsProcessorFeaturePresent(HAS_CRC32),
                         IsProcessorFeaturePresent(HAS_DOTPROD), 0);
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>

static int is_set(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}

static int cpu_features(void) { /* Every Mac with such a CPU has the first two. */
    return features_from(1, 1, is_set("hw.optional.arm.FEAT_I8MM"));
}
#else
#include <sys/auxv.h>

static int cpu_features(void) {
    enum { CAPABILITIES = 16, MORE_CAPABILITIES = 26 };
    unsigned long first = getauxval(CAPABILITIES), second = getauxval(MORE_CAPABILITIES);
    return features_from(first >> 7 & 1, first >> 20 & 1, second >> 13 & 1);
}
#endif

static inline uint64_t add_to_crc(uint64_t crc, uint64_t bytes) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(bytes));
    return crc;
}

#endif

static const struct level *level_called(const char *name) {
    for (size_t at = 0; at < sizeof LEVELS / sizeof *LEVELS; at++)
        if (!strcmp(LEVELS[at].name, name)) return &LEVELS[at];
    return NULL;
}
