// Calls the C library's entry points for the Python process on its standard input and output. See `host.py`.
//
// Their arguments point into that process. None of its addresses is mapped here, so the first touch of each 64 KiB
// faults, and the handler borrows a copy to put at the same address. All copies go back when the call ends.
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "abi.h"

const kernel_set *tl_kernels(const char *name);
kernel *tl_find_kernel(const kernel_set *set, const char *name);
void tl_run(const op *ops, int64_t count);
int64_t tl_op_bytes(void);

enum { LOAN_BYTES = 1 << 16, MAX_LOANS = 1 << 16 };
enum function { TL_KERNELS, TL_FIND_KERNEL, TL_RUN, TL_OP_BYTES, MEMCPY };
enum message { BORROW, GIVE_BACK, RESULT };

static char *volatile borrowed[MAX_LOANS];
static volatile int num_borrowed;

// The usual one clears with `dc zva`, after whose fault qemu may not resume in the right place.
void *__wrap_memset(void *to, int byte, size_t size) {
    for (size_t i = 0; i < size; i++) ((volatile char *)to)[i] = byte;
    return to;
}

static void receive(void *data, ssize_t size) {
    for (ssize_t done = 0, count; done < size; done += count)
        if ((count = read(STDIN_FILENO, (char *)data + done, size - done)) <= 0) _exit(0);
}

static void send(const void *data, ssize_t size) {
    for (ssize_t done = 0, count; done < size; done += count)
        if ((count = write(STDOUT_FILENO, (const char *)data + done, size - done)) <= 0) _exit(0);
}

static void say(enum message message, uint64_t value) {
    const uint64_t words[] = {message, value};
    send(words, sizeof words);
}

static void borrow(int signal, siginfo_t *fault, void *context) {
    char *loan = (char *)((uintptr_t)fault->si_addr / LOAN_BYTES * LOAN_BYTES);
    if (num_borrowed == MAX_LOANS) _exit(1);
    say(BORROW, (uintptr_t)fault->si_addr);
    mmap(loan, LOAN_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    receive(loan, LOAN_BYTES);
    borrowed[num_borrowed++] = loan;
}

static void give_all_back(void) {
    while (num_borrowed) {
        char *loan = borrowed[--num_borrowed];
        say(GIVE_BACK, (uintptr_t)loan);
        send(loan, LOAN_BYTES);
        munmap(loan, LOAN_BYTES);
    }
}

static uint64_t call(enum function function, uint64_t a, uint64_t b, uint64_t c) {
    switch (function) {
    case TL_KERNELS: return (uintptr_t)tl_kernels((const char *)a);
    case TL_FIND_KERNEL: return (uintptr_t)tl_find_kernel((const kernel_set *)a, (const char *)b);
    case TL_RUN: tl_run((const op *)a, b); return 0;
    case TL_OP_BYTES: return tl_op_bytes();
    case MEMCPY: memcpy((void *)a, (const void *)b, c); return 0;
    }
    _exit(1);
}

int main(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = borrow, .sa_flags = SA_SIGINFO}, NULL);
    for (;;) {
        uint64_t request[4];
        receive(request, sizeof request);
        const uint64_t result = call(request[0], request[1], request[2], request[3]);
        give_all_back();
        say(RESULT, result);
    }
}
