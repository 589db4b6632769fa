// Real native faults for the tests.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone))

namespace codec {
template <typename Pixel> KEEP int decode_block(volatile Pixel *pixels) { return pixels[2] + 1; }

// Its frame's address depends on a register other than the stack pointer.
KEEP int decode_row(int width) {
    volatile char *row = static_cast<char *>(__builtin_alloca(width));
    alignas(64) volatile char aligned[64] = {};
    row[0] = aligned[0];
    return decode_block<long>(nullptr) + row[0];
}

KEEP int descend(volatile char *outer) {
    volatile char frame[512];
    frame[0] = outer ? outer[0] : 0;
    return frame[0] == 1 ? 0 : descend(frame) + 1;
}

// As in a logging library, whose every failed check ends in the same frames.
template <int Depth> KEEP int fail_check() { return fail_check<Depth - 1>() + 1; }
template <> KEEP int fail_check<0>() { abort(); }
}  // namespace codec

static volatile int zero;
static const char *volatile nowhere_near = reinterpret_cast<const char *>(8);
static pid_t owner;
static int uses;

static void *crash_here(void *) { return reinterpret_cast<void *>(long(codec::decode_row(zero + 9))); }

extern "C" {
int read_null() { return codec::decode_row(zero + 40) + 1; }
int in_libc() { return strlen(reinterpret_cast<char *>(long(zero + 8))) + 1; }
int divide() { return (zero + 7) / zero; }
int illegal() { __builtin_trap(); }
int give_up() { abort(); }
int overflow() { return codec::descend(nullptr) + 1; }
int call_null() { return reinterpret_cast<int (*)()>(long(zero))() + 1; }

int smash() {
    memset(__builtin_frame_address(0), 0x41 + zero, 512);
    return zero;
}

int in_thread() {
    pthread_t thread;
    pthread_create(&thread, nullptr, crash_here, nullptr);
    return pthread_join(thread, nullptr);
}

int lock_twice() {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    return pthread_mutex_lock(&lock) + pthread_mutex_lock(&lock);
}

// Like a thread pool: it works only in the process that first used it.
int use_pool() {
    owner = owner ? owner : getpid();
    return owner == getpid() ? 0 : read_null();
}

int check_data() { return codec::fail_check<4>() + 1; }
int check_pool() {
    owner = owner ? owner : getpid();
    return owner == getpid() ? 0 : codec::fail_check<4>() + 1;
}

__attribute__((weak)) void *PyUnicode_FromStringAndSize(const char *, long);
int name_data() { return !PyUnicode_FromStringAndSize(nowhere_near, 64); }
int name_pool() {
    owner = owner ? owner : getpid();
    return owner == getpid() ? 0 : !PyUnicode_FromStringAndSize(nowhere_near, 64);
}

int third_use_crashes() { return ++uses == 3 ? read_null() : 0; }
}
