// The thread pool. Each thread works through a contiguous share of a job, so that it reads weights in order, and then
// takes items from the others' shares, so that a thread which lost its core to the router delays nobody for long.
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "abi.h"

enum { MAX_THREADS = 256, STACK_BYTES = 8 << 20, SPINS_PER_YIELD = 256, IDLE_SPIN_NS = 200000 };

// The items of the job that each thread has left. Some CPUs fetch cache lines in pairs, hence the alignment.
static struct {
    _Alignas(128) _Atomic uint64_t range;  // end << 32 | next
} shares[MAX_THREADS];

static struct {
    _Alignas(128) task *run;
    const void *context;
    _Atomic uint64_t serial;
    _Alignas(128) _Atomic int64_t unfinished;
} job;

static _Atomic int64_t pool_size = 1, sleepers;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static inline void relax(uint64_t spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// `job` is read only after an item is claimed. It cannot be replaced until that item is reported as finished.
static void work(int64_t self) {
    const int64_t size = pool_size;
    int64_t finished = 0;
    for (int64_t i = 0; i < size; i++) {
        _Atomic uint64_t *share = &shares[(self + i) % size].range;
        for (uint64_t range = *share; (uint32_t)range < range >> 32;) {
            bool own = i == 0;  // the owner takes from the front, others from the back
            uint64_t rest = own ? range + 1 : range - (1ULL << 32);
            if (!atomic_compare_exchange_weak(share, &range, rest)) continue;
            job.run(job.context, own ? (uint32_t)range : (range >> 32) - 1);
            finished++;
            range = *share;
        }
    }
    if (finished) job.unfinished -= finished;
}

// Spins for a while, since a step's next job comes within microseconds, and then sleeps.
static void wait_for_job(uint64_t seen) {
    int64_t deadline = now_ns() + IDLE_SPIN_NS;
    for (uint64_t spins = 1; job.serial == seen; spins++) {
        relax(spins);
        if (spins % SPINS_PER_YIELD || now_ns() < deadline) continue;
        pthread_mutex_lock(&sleep_lock);
        sleepers++;
        while (job.serial == seen) pthread_cond_wait(&wake, &sleep_lock);
        sleepers--;
        pthread_mutex_unlock(&sleep_lock);
    }
}

static void *worker(void *self) {
    fesetenv(FE_DFL_ENV);  // as in `tl_run`. A thread starts with the modes of its creator
    for (;;) {
        uint64_t seen = job.serial;
        work((intptr_t)self);
        wait_for_job(seen);
    }
    return NULL;
}

void parallel_for(task *run, const void *context, int64_t count) {
    int64_t size = pool_size;
    if (count <= 1 || size == 1) {
        for (int64_t i = 0; i < count; i++) run(context, i);
        return;
    }
    job.run = run;
    job.context = context;
    job.unfinished = count;
    for (int64_t i = 0; i < size; i++) {
        uint64_t range = (uint64_t)(count * (i + 1) / size) << 32 | (uint64_t)(count * i / size);
        atomic_store_explicit(&shares[i].range, range, memory_order_release);
    }
    job.serial++;
    if (sleepers) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    work(0);
    for (uint64_t spins = 1; job.unfinished; spins++) relax(spins);
}

int64_t count_threads(void) { return pool_size; }

// Grows the pool to `count` threads, the caller included, or as near as the system allows. Not during a job.
void tl_start_threads(int64_t count) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    for (pthread_t thread; pool_size < count && pool_size < MAX_THREADS; pool_size++)
        if (pthread_create(&thread, &attributes, worker, (void *)(intptr_t)pool_size)) break;
    pthread_attr_destroy(&attributes);
}
