// Runs the native kernels for `remote_kernels.py`, which describes the messages.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

typedef struct {
    int64_t address, size, holds_pointers;
} Region;

static void receive(void *into, size_t size) {
    if (fread(into, 1, size, stdin) != size) exit(0);
}

static void relocate(int64_t *words, int64_t size, Region *regions, char **copies, int64_t count) {
    for (int64_t *word = words; word < words + size / 8; word++) {
        for (int64_t i = 0; i < count; i++) {
            if (*word < regions[i].address || *word >= regions[i].address + regions[i].size)
                continue;
            *word = (int64_t)(copies[i] + (*word - regions[i].address));
            break;
        }
    }
}

int main(int argc, char **argv) {
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    int64_t (*run)(const Call *, int64_t, int64_t) = dlsym(library, "run_calls");
    int64_t (*measure)(const void *) = dlsym(library, "packed_bytes");
    for (;;) {
        struct {
            char function[32];
            int64_t rows, threads, count;
        } head;
        receive(&head, sizeof head);
        Region regions[head.count];
        char *copies[head.count];
        receive(regions, sizeof regions);
        for (int64_t i = 0; i < head.count; i++)
            receive(copies[i] = malloc(regions[i].size), regions[i].size);
        for (int64_t i = 0; i < head.count; i++)
            if (regions[i].holds_pointers)
                relocate((int64_t *)copies[i], regions[i].size, regions, copies, head.count);

        int64_t result = 0;
        void *function = dlsym(library, head.function);
        if (function == measure)
            result = measure(copies[0]);
        else
            result = run(&(Call){function, copies[0], &head.rows}, 1, head.threads);

        fwrite(&result, sizeof result, 1, stdout);
        for (int64_t i = 0; i < head.count; i++) {
            if (!regions[i].holds_pointers) fwrite(copies[i], 1, regions[i].size, stdout);
            free(copies[i]);
        }
        fflush(stdout);
    }
}
