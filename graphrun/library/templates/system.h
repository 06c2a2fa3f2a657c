/* What a library needs of the operating system, on POSIX and on Windows.

   The runtime calls the first group through a table, so those take and return whole words. */

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t word;

#define PATH_BYTES 4096

#ifdef _WIN32

#include <windows.h>

static word yield_cpu(void) { return SwitchToThread(); }
static word process_id(void) { return GetCurrentProcessId(); }
static word advise_pages(void *start, word bytes, word advice) { return 0; }

static word start_thread(void *function, void *argument) {
    HANDLE thread = CreateThread(NULL, 2 << 20, (LPTHREAD_START_ROUTINE)function, argument,
                                 STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread ? (word)thread : -1;
}

static word join_thread(word thread) {
    WaitForSingleObject((HANDLE)thread, INFINITE);
    return CloseHandle((HANDLE)thread);
}

static void *new_lock(void) { return CreateSemaphoreW(NULL, 1, 1, NULL); }
static word acquire_lock(void *lock) { return !WaitForSingleObject(lock, INFINITE); }
static void release_lock(void *lock) { ReleaseSemaphore(lock, 1, NULL); }
static void free_lock(void *lock) { CloseHandle(lock); }

static void *map_zeros(word bytes) {
    return VirtualAlloc(NULL, bytes, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE);
}

static void unmap_zeros(void *start, word bytes) { VirtualFree(start, 0, MEM_RELEASE); }

/* Set `*size`, and map the file if that is as expected. Return why it cannot be read, or NULL. */
static const char *map_file(const char *path, word expected, word *size, char **start) {
    wchar_t wide[PATH_BYTES];
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, PATH_BYTES))
        return "Its path is not UTF-8, or is too long";
    HANDLE file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                              OPEN_EXISTING, 0, NULL);
    if (file == INVALID_HANDLE_VALUE) {
        DWORD code = GetLastError();
        int is_missing = code == ERROR_FILE_NOT_FOUND || code == ERROR_PATH_NOT_FOUND;
        return strerror(is_missing ? ENOENT : EACCES);
    }
    LARGE_INTEGER bytes = {0};
    GetFileSizeEx(file, &bytes);
    if ((*size = bytes.QuadPart) == expected) {
        HANDLE mapping = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
        if (mapping) {
            *start = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0);
            CloseHandle(mapping);
        }
    }
    CloseHandle(file);
    return *size == expected && !*start ? strerror(ENOMEM) : NULL;
}

static void unmap_file(void *start, word bytes) { UnmapViewOfFile(start); }

/* Unlocking pages that are not locked takes them out of the working set. */
static void forget_pages(void *start, word bytes) { VirtualUnlock(start, bytes); }

/* Write the path of the library that holds `address`, or nothing if it is not known. */
static void find_library(const void *address, char path[PATH_BYTES]) {
    HMODULE module;
    wchar_t wide[PATH_BYTES];
    DWORD flags =
        GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    if (!GetModuleHandleExW(flags, address, &module) ||
        !GetModuleFileNameW(module, wide, PATH_BYTES) ||
        !WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, PATH_BYTES, NULL, NULL))
        path[0] = 0;
}

static int is_separator(char c) { return c == '/' || c == '\\'; }

static int usable_cpus(void) {
    DWORD_PTR own, all;
    int is_known = GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own;
    if (is_known) return __builtin_popcountll(own);
    return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

static uint64_t clock_ticks(void) {
    LARGE_INTEGER now;
    QueryPerformanceCounter(&now);
    return now.QuadPart;
}

#else

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static word yield_cpu(void) { return sched_yield(); }
static word process_id(void) { return getpid(); }

static word advise_pages(void *start, word bytes, word advice) {
#ifdef __linux__
    return madvise(start, bytes, (int)advice);
#else
    return 0;
#endif
}

/* A new thread blocks all signals, which are the application's to handle. */
static word start_thread(void *function, void *argument) {
    pthread_t thread;
    pthread_attr_t settings;
    sigset_t all, before;
    if (pthread_attr_init(&settings)) return -1;
    pthread_attr_setstacksize(&settings, 2 << 20);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&thread, &settings, (void *(*)(void *))function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&settings);
    return failure ? -1 : (word)thread;
}

static word join_thread(word thread) { return pthread_join((pthread_t)thread, NULL); }

/* A lock that any thread may release. It is no sem_t, since macOS has no unnamed ones. */
struct lock {
    pthread_mutex_t mutex;
    pthread_cond_t released;
    int is_held;
};

static void *new_lock(void) {
    struct lock *lock = malloc(sizeof *lock);
    if (lock) *lock = (struct lock){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    return lock;
}

static word acquire_lock(struct lock *lock) {
    pthread_mutex_lock(&lock->mutex);
    while (lock->is_held) pthread_cond_wait(&lock->released, &lock->mutex);
    lock->is_held = 1;
    pthread_mutex_unlock(&lock->mutex);
    return 1;
}

static void release_lock(struct lock *lock) {
    pthread_mutex_lock(&lock->mutex);
    lock->is_held = 0;
    pthread_mutex_unlock(&lock->mutex);
    pthread_cond_signal(&lock->released);
}

/* Not destroyed first: in a forked child, that would wait for a thread that is not there. */
static void free_lock(struct lock *lock) { free(lock); }

static void *map_zeros(word bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

static void unmap_zeros(void *start, word bytes) { munmap(start, bytes); }

/* Set `*size`, and map the file if that is as expected. Return why it cannot be read, or NULL. */
static const char *map_file(const char *path, word expected, word *size, char **start) {
    struct stat status;
    const char *failure = NULL;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return strerror(errno);
    if (fstat(file, &status) || !S_ISREG(status.st_mode)) {
        failure = "It is not a file";
    } else if ((*size = status.st_size) == expected) {
        void *mapping = mmap(NULL, expected, PROT_READ, MAP_PRIVATE, file, 0);
        if (mapping == MAP_FAILED) failure = strerror(errno);
        else *start = mapping;
    }
    close(file);
    return failure;
}

static void unmap_file(void *start, word bytes) { munmap(start, bytes); }

/* Take a mapped file's pages out of resident memory. Reading them brings them back. */
static void forget_pages(char *start, word bytes) {
    word before = (word)start % sysconf(_SC_PAGESIZE);
    madvise(start - before, before + bytes, MADV_DONTNEED);
}

/* Write the path of the library that holds `address`, or nothing if it is not known. */
static void find_library(const void *address, char path[PATH_BYTES]) {
    Dl_info library;
    if (!dladdr(address, &library) || !realpath(library.dli_fname, path)) path[0] = 0;
}

static int is_separator(char c) { return c == '/'; }

#ifdef __linux__
/* Read up to two numbers from a file. Those that are not there stay as they were. */
static void read_numbers(const char *path, long long *first, long long *second) {
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fscanf(file, "%lld %lld", first, second) < 1) *first = 0;
    fclose(file);
}

/* Count the CPUs that this process may keep busy, by its affinity and its container's quota. */
static int usable_cpus(void) {
    cpu_set_t own;
    long long count = sched_getaffinity(0, sizeof own, &own) ? CPU_SETSIZE : CPU_COUNT(&own);
    long long quota = 0, period = 0;
    read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period);
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, &quota);
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, &period);
    if (quota > 0 && period > 0 && quota < count * period) count = (quota + period - 1) / period;
    return (int)count;
}
#else
static int usable_cpus(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }
#endif

static uint64_t clock_ticks(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

#endif
