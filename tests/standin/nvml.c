/* The part of NVML that devmem calls, with the layouts that nvidia-ml-py gives it.
 *
 * NVML lists a process only once that has a context. On a card that is split with MIG, the card's own
 * figures need privileges, and only those of its instances can be read. */
#include "standin.h"

#include <stdio.h>
#include <unistd.h>

enum { SUCCESS, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE };

#define CONTEXT_BYTES ((size_t)300 << 20)
#define MIG_SLOTS 7
#define VALUE_NOT_AVAILABLE (-1ull)

/* `show_to_nvml` in __init__.py describes these. */
typedef struct {
    size_t others_bytes;
    size_t microseconds;
    size_t in_container;
    size_t mig_instances;
    size_t wddm;
} Setting;

static Setting setting;
static size_t listings;

/* A handle points to one of these. The process runs on the last instance. */
typedef struct {
    int device;
    bool is_instance;
    bool has_process;
} Card;

static Card cards[DEVICE_COUNT][1 + MIG_SLOTS];

typedef struct {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} ProcessInfo;

typedef struct {
    unsigned long long total, free, used;
} MemoryInfo;

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device;
} PciInfo;

cudaError_t standin_set_nvml(const Setting *wanted) {
    ENTER(CONTROL);
    setting = *wanted;
    for (int device = 0; device < DEVICE_COUNT; device++)
        for (size_t slot = 0; slot <= MIG_SLOTS; slot++)
            cards[device][slot] = (Card){device, slot > 0, slot == setting.mig_instances};
    return cudaSuccess;
}

cudaError_t standin_nvml_listings(size_t *count) {
    ENTER(CONTROL);
    *count = listings;
    return cudaSuccess;
}

static size_t own_bytes(const Card *card) {
    return card->has_process && context_exists(card->device) ? CONTEXT_BYTES + counters.used[card->device] : 0;
}

static bool needs_privileges(const Card *card) {
    return setting.mig_instances > 0 && !card->is_instance;
}

int nvmlInitWithFlags(unsigned flags) {
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = DEVICE_COUNT;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
    if (index >= DEVICE_COUNT)
        return NOT_FOUND;
    *card = cards[index];
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Card **card) {
    unsigned bus;
    return sscanf(id, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus - 1, card) : NOT_FOUND;
}

int nvmlDeviceGetPciInfo_v3(const Card *card, PciInfo *info) {
    *info = (PciInfo){.bus = card->device + 1};
    return SUCCESS;
}

int nvmlDeviceGetMigMode(const Card *card, unsigned *current, unsigned *pending) {
    *current = *pending = setting.mig_instances > 0;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(const Card *card, unsigned *count) {
    *count = MIG_SLOTS;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(const Card *card, unsigned index, Card **instance) {
    if (index >= setting.mig_instances)
        return NOT_FOUND;
    *instance = &cards[card->device][1 + index];
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(const Card *card, MemoryInfo *info) {
    ENTER(CONTROL);
    size_t used = setting.others_bytes + own_bytes(card);
    *info = (MemoryInfo){capacity, capacity > used ? capacity - used : 0, used};
    return needs_privileges(card) ? NO_PERMISSION : SUCCESS;
}

/* Asked with room for none, it tells how many there are. */
int nvmlDeviceGetComputeRunningProcesses_v3(const Card *card, unsigned *count, ProcessInfo *processes) {
    if (*count == 0 && setting.microseconds > 0)
        usleep(setting.microseconds);
    ENTER(CONTROL);
    listings += *count == 0;
    if (needs_privileges(card))
        return NO_PERMISSION;
    unsigned room = *count;
    *count = own_bytes(card) > 0;
    if (*count > room)
        return INSUFFICIENT_SIZE;
    /* In a container it gives the id that the process has outside. */
    unsigned pid = getpid() + setting.in_container;
    if (*count > 0)
        processes[0] = (ProcessInfo){pid, setting.wddm ? VALUE_NOT_AVAILABLE : own_bytes(card)};
    return SUCCESS;
}
