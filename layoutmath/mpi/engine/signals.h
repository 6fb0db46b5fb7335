/* How ranks of one node tell each other that something in their shared window is ready.
 *
 * A signal has one writer. Its stamp only grows, and is stored with release and loaded with acquire ordering: whoever
 * sees a stamp also sees all that its writer stored before it, and the writer's earlier loads are over. That holds on
 * ARM as on x86. */
#ifndef LM_SIGNALS_H
#define LM_SIGNALS_H

#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

/* 128 bytes keep two signals out of one cache line, and out of one prefetched pair of lines. */
typedef struct {
    _Alignas(128) _Atomic uint64_t stamp;
    uint64_t value;
} lm_signal;

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics that take a lock do not work between processes");

static inline void lm_raise(lm_signal *signal, uint64_t stamp, uint64_t value)
{
    signal->value = value;
    atomic_store_explicit(&signal->stamp, stamp, memory_order_release);
}

static inline uint64_t lm_stamp(lm_signal *signal)
{
    return atomic_load_explicit(&signal->stamp, memory_order_acquire);
}

/* Tell the core that this is a spin-wait. */
static inline void lm_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline double lm_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
