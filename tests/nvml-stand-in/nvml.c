/* A stand-in for NVIDIA's management library, so that tests run Tender's real loading code.
 *
 *     cc -shared -fPIC -o DIR/libnvidia-ml.so.1 nvml.c
 *     LD_LIBRARY_PATH=DIR NVML_STAND_IN_GPUS=4 tender agent ...
 *
 * Each variable below starts with NVML_STAND_IN_. Lists are separated by commas and have one item
 * per GPU of the machine; a list that is too short repeats its last item. A GPU's number is its place
 * in these lists. Its index is its place, in PCI order, among the GPUs that the caller could open
 * when it initialised the library.
 *
 *   GPUS         How many GPUs, up to 64. Default 2.
 *   MINORS       Device minors. Default: the numbers in reverse. Give one for every GPU.
 *   BUSES        PCI buses, from 1 to 100. Default: in the order of the lists. Give one for every GPU.
 *   NODES        The folder of the nodes nvidia<minor>. A GPU is hidden from a caller that is denied
 *                its node. A node that is missing or has no driver hides nothing. Default /dev.
 *   MODELS       Model names. Default "NVIDIA H100 80GB HBM3".
 *   MEM_MIB      Memory sizes; 0 means that the GPU reports none. Default 81559.
 *   UUID_PREFIX  A UUID is this, a dash and the number. Default "GPU-stand-in".
 *   NVLINK       Island numbers: GPUs with the same one are linked; 0 means no link. Default 0.
 *   NVSWITCH     If 1, each island's links go to a switch instead of from GPU to GPU.
 *   BLIND_LINKS  How many links, before the others, are up but do not tell where they lead. Default 0.
 *   PCIE_SWITCH  PCIe switch numbers; 0 means none. Default 0.
 *   NUMA         NUMA node numbers. Default 0.
 *   LOST         If 1, that GPU has fallen off the bus. Default 0.
 *   INIT_ERROR   The code with which initialisation fails, such as 9 (driver not loaded) or
 *                18 (driver and library differ). Default 0, success.
 *   UTILISATION  Percent. Default 0.
 *   WATTS        The power that it draws, of a limit of 700. Default 500.
 *   USED_MIB     Memory in use. Default 0.
 *   ECC          Uncorrectable errors since the last reset; -1 means that it has no ECC. Default 0.
 *   HANG         While 1, every call about that GPU blocks. Default 0.
 *   PIDS         The compute processes on it, joined by "+". "PID:MIB" gives one's memory. Default none.
 *   MPS_PIDS     The clients of its MPS server, likewise.
 *   GRAPHICS_PIDS  Its graphics processes, likewise.
 *   MIG          If 1, it is in MIG mode. Default -1.
 *   SLICES       The profiles of its MIG slices, such as 1g.10gb, joined by "+". A "-" is a free place.
 *                Slice N, from 0, is GPU instance N + 1, and its UUID is "MIG-", the GPU's, a dot and N.
 *                SLICE_PIDS has the processes of every slice, as PIDS has a GPU's. Default none.
 *   COMPUTE_MODE 0 is Default, 2 Prohibited and 3 Exclusive Process. Default 0.
 *   FABRIC       0 is no fabric, 1 not started, 2 in progress and 3 completed. Default 0.
 *   FABRIC_ERROR The code with which a completed registration with the fabric failed. Default 0.
 *   RECOVERY     The recovery action: 0 is none, 1 a reset, 2 a reboot, 3 a drain of peer-to-peer
 *                traffic and 4 a drain and a reset. Default -1.
 *   DIR          A folder through which a test changes things at run time. A file in it with one of
 *                the names above overrides that variable; replace it by renaming. Each line
 *                "NUMBER XID" that is appended to the file XIDS is one event. Default
 *                /dev/nvml-stand-in, so that a host with its own /dev needs no variable.
 *
 * For MIG, COMPUTE_MODE, FABRIC and RECOVERY, -1 means that the query is not supported. Compiled with
 * -DOLD_DRIVER, the library lacks those functions, and the newer ones for memory and NVLink. With
 * -DNEW_DRIVER it has only the versioned query of the fabric.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
enum { RECOVERY_ACTION_FIELD = 230, UNSIGNED_INT = 1, UNSUPPORTED = -1 };
enum { INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15, VERSION_MISMATCH = 25 };
enum { XID_EVENT = 8, UNCORRECTED = 1, VOLATILE = 0, POLL_MS = 10 };
enum { TOPOLOGY_SINGLE = 10, TOPOLOGY_NODE = 40, TOPOLOGY_SYSTEM = 50 };
enum { MAX_GPUS = 64, MAX_LINKS = 18, FIRST_GPU_BUS = 0x10, FIRST_SWITCH_BUS = 0x80 };

/* A handle is the GPU's number plus one, so that it is never null. */
typedef uintptr_t device;
/* A slice's has its GPU's in the low bits, and its own number plus one above them. */
enum { SLICE_SHIFT = 8, MAX_SLICES = 7, SLICE_RESERVE_MIB = 512 };
static device whole(device gpu) { return gpu % (1 << SLICE_SHIFT); }
static unsigned instance(device gpu) { return gpu >> SLICE_SHIFT; }

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} pci_info;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} memory_info;

typedef struct {
    unsigned pid;
    unsigned long long used_memory;
    unsigned gpu_instance, compute_instance;
} process_info;

typedef struct {
    device gpu;
    unsigned long long type, data;
    unsigned gpu_instance, compute_instance;
} event;

typedef struct {
    unsigned char cluster_uuid[16];
    unsigned status, clique;
    unsigned char state;
} fabric_info;

typedef struct {
    unsigned version;
    fabric_info first_form;
    unsigned health;
} fabric_info_v2;

typedef struct {
    unsigned field, scope;
    long long timestamp, latency;
    unsigned type, status;
    union {
        unsigned number;
        unsigned long long widest;
    } value;
} field_value;

/* As in the real library, a set hears only of what happens after its GPU was registered. */
typedef struct {
    device gpu;
    long offset;
} event_set;

/* The GPUs that this process sees, by index. */
static device visible[MAX_GPUS];
static unsigned visible_count;

static const char *settings_dir(void) {
    const char *dir = getenv("NVML_STAND_IN_DIR");
    return dir ? dir : "/dev/nvml-stand-in";
}

static FILE *open_in_dir(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", settings_dir(), name);
    return fopen(path, "re");
}

/* The result lasts until this thread's next call. */
static const char *setting(const char *name, const char *fallback) {
    static __thread char text[1024];
    const char *value = NULL;
    FILE *file = open_in_dir(name);
    if (file) {
        value = fgets(text, sizeof text, file);
        if (value) text[strcspn(text, "\n")] = 0;
        fclose(file);
    } else {
        snprintf(text, sizeof text, "NVML_STAND_IN_%s", name);
        value = getenv(text);
    }
    return value && *value ? value : fallback;
}

static const char *item(const char *list, device gpu) {
    gpu = whole(gpu);
    for (const char *comma; gpu > 1 && (comma = strchr(list, ',')); gpu--) list = comma + 1;
    return list;
}

static unsigned number(const char *name, const char *fallback, device gpu) {
    return (unsigned)atoi(item(setting(name, fallback), gpu));
}

/* It ends at a plus sign or a comma, and is null if there is no such slice. */
static const char *profile_of(device slice) {
    const char *profile = item(setting("SLICES", ""), slice);
    for (unsigned left = instance(slice); left > 1; left--) {
        profile += strcspn(profile, "+,");
        if (*profile++ != '+') return NULL;
    }
    return *profile >= '1' && *profile <= '9' ? profile : NULL;
}

static unsigned gpu_count(void) {
    unsigned count = number("GPUS", "2", 1);
    return count < MAX_GPUS ? count : MAX_GPUS;
}

static unsigned minor_of(device gpu) {
    return setting("MINORS", NULL) ? number("MINORS", NULL, gpu) : gpu_count() - gpu;
}

static unsigned bus_of(device gpu) {
    return FIRST_GPU_BUS + (setting("BUSES", NULL) ? number("BUSES", NULL, gpu) : gpu);
}

static int is_denied(device gpu) {
    char path[4096];
    unsigned minor = minor_of(gpu);
    snprintf(path, sizeof path, "%s/nvidia%u", setting("NODES", "/dev"), minor);
    int node = open(path, O_RDONLY | O_CLOEXEC);
    if (node < 0) return errno == EPERM || errno == EACCES;
    close(node);
    return 0;
}

/* What any call about a GPU meets first. */
static int reach(device gpu) {
    while (number("HANG", "0", gpu)) usleep(POLL_MS * 1000);
    return number("LOST", "0", gpu) ? GPU_IS_LOST : SUCCESS;
}

static int list_processes(const char *name, device gpu, unsigned *count, process_info *processes) {
    if (reach(gpu)) return GPU_IS_LOST;
    unsigned room = *count;
    *count = 0;
    for (char *next = (char *)item(setting(name, ""), gpu); *next >= '0' && *next <= '9';) {
        unsigned pid = (unsigned)strtoul(next, &next, 10);
        unsigned long long mib = *next == ':' ? strtoull(next + 1, &next, 10) : 1;
        if (*count < room) processes[*count] = (process_info){pid, mib << 20, ~0u, ~0u};
        ++*count;
        next += *next == '+';
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

static int describe_bus(unsigned bus, pci_info *info) {
    *info = (pci_info){.bus = bus};
    snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", bus);
    return SUCCESS;
}

int nvmlInit_v2(void) {
    device found[MAX_GPUS] = {0};
    unsigned count = 0;
    for (device gpu = 1; gpu <= gpu_count() && count < MAX_GPUS; gpu++) {
        if (is_denied(gpu)) continue;
        unsigned place = count++;
        for (; place > 0 && bus_of(found[place - 1]) > bus_of(gpu); place--) found[place] = found[place - 1];
        found[place] = gpu;
    }
    memcpy(visible, found, sizeof found);
    visible_count = count;
    return (int)number("INIT_ERROR", "0", 1);
}

int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }

const char *nvmlErrorString(int code) { return "an error of the stand-in"; }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "550.0-stand-in");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = visible_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *gpu) {
    if (index >= visible_count) return INVALID_ARGUMENT;
    *gpu = visible[index];
    return reach(*gpu);
}

int nvmlDeviceGetIndex(device gpu, unsigned *index) {
    for (*index = 0; *index < visible_count; ++*index)
        if (visible[*index] == gpu) return SUCCESS;
    return INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(device gpu, char *uuid, unsigned size) {
    const char *prefix = setting("UUID_PREFIX", "GPU-stand-in");
    if (instance(gpu))
        snprintf(uuid, size, "MIG-%s-%u.%u", prefix, (unsigned)whole(gpu) - 1, instance(gpu) - 1);
    else
        snprintf(uuid, size, "%s-%u", prefix, (unsigned)gpu - 1);
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, device *gpu) {
    char uuid[96];
    for (unsigned index = 0; index < visible_count; index++) {
        *gpu = visible[index];
        nvmlDeviceGetUUID(*gpu, uuid, sizeof uuid);
        if (strcmp(uuid, wanted) == 0) return reach(*gpu);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetMinorNumber(device gpu, unsigned *minor) {
    *minor = minor_of(gpu);
    return SUCCESS;
}

int nvmlDeviceGetName(device gpu, char *name, unsigned size) {
    const char *model = item(setting("MODELS", "NVIDIA H100 80GB HBM3"), gpu);
    int length = snprintf(name, size, "%.*s", (int)strcspn(model, ","), model);
    const char *profile = instance(gpu) ? profile_of(gpu) : NULL;
    if (profile) snprintf(name + length, size - length, " MIG %.*s", (int)strcspn(profile, "+,"), profile);
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(device gpu, unsigned rates[2]) {
    rates[0] = number("UTILISATION", "0", gpu);
    rates[1] = 0;
    return reach(gpu);
}

int nvmlDeviceGetPowerUsage(device gpu, unsigned *milliwatts) {
    *milliwatts = 1000 * number("WATTS", "500", gpu);
    return reach(gpu);
}

int nvmlDeviceGetEnforcedPowerLimit(device gpu, unsigned *milliwatts) {
    *milliwatts = 700000;
    return reach(gpu);
}

int nvmlDeviceGetTotalEccErrors(device gpu, int kind, int counter, unsigned long long *count) {
    if (reach(gpu)) return GPU_IS_LOST;
    unsigned errors = number("ECC", "0", gpu);
    /* Every GPU has had errors that were corrected, or that came before its last reset. */
    *count = kind == UNCORRECTED && counter == VOLATILE ? errors : 7;
    return errors == ~0u ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(device gpu, unsigned *count, process_info *processes) {
    return list_processes(instance(gpu) ? "SLICE_PIDS" : "PIDS", gpu, count, processes);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(device gpu, unsigned *count, process_info *processes) {
    return list_processes("MPS_PIDS", gpu, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(device gpu, unsigned *count, process_info *processes) {
    return list_processes("GRAPHICS_PIDS", gpu, count, processes);
}

int nvmlEventSetCreate(event_set **set) {
    *set = calloc(1, sizeof **set);
    return SUCCESS;
}

int nvmlEventSetFree(event_set *set) {
    free(set);
    return SUCCESS;
}

/* A set here holds one GPU, which is all that Tender puts in one. */
int nvmlDeviceRegisterEvents(device gpu, unsigned long long types, event_set *set) {
    if (set->gpu || types != XID_EVENT) return INVALID_ARGUMENT;
    struct stat status = {0};
    FILE *file = open_in_dir("XIDS");
    if (file) {
        fstat(fileno(file), &status);
        fclose(file);
    }
    *set = (event_set){gpu, status.st_size};
    return reach(gpu);
}

static int next_xid(event_set *set, event *data) {
    FILE *file = open_in_dir("XIDS");
    if (!file) return 0;
    char line[64];
    unsigned which, xid;
    int found = 0;
    fseek(file, set->offset, SEEK_SET);
    while (!found && fgets(line, sizeof line, file) && strchr(line, '\n')) {
        set->offset = ftell(file);
        found = sscanf(line, "%u %u", &which, &xid) == 2 && which + 1 == set->gpu;
    }
    fclose(file);
    if (found) *data = (event){set->gpu, XID_EVENT, xid, ~0u, ~0u};
    return found;
}

int nvmlEventSetWait_v2(event_set *set, event *data, unsigned timeout_ms) {
    unsigned step = access(settings_dir(), F_OK) == 0 ? POLL_MS : timeout_ms;
    for (unsigned waited = 0; !next_xid(set, data); waited += step) {
        if (reach(set->gpu)) return GPU_IS_LOST;
        if (waited >= timeout_ms) return TIMEOUT;
        usleep(step * 1000);
    }
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(device gpu, pci_info *info) {
    return describe_bus(bus_of(gpu), info);
}

int nvmlDeviceGetTopologyCommonAncestor(device a, device b, unsigned *level) {
    unsigned pcie_switch = number("PCIE_SWITCH", "0", a);
    if (pcie_switch && pcie_switch == number("PCIE_SWITCH", "0", b))
        *level = TOPOLOGY_SINGLE;
    else
        *level = number("NUMA", "0", a) == number("NUMA", "0", b) ? TOPOLOGY_NODE : TOPOLOGY_SYSTEM;
    return SUCCESS;
}

#ifndef OLD_DRIVER

int nvmlDeviceGetMemoryInfo_v2(device gpu, memory_info *memory) {
    if (reach(gpu)) return GPU_IS_LOST;
    memory->total = (unsigned long long)number("MEM_MIB", "81559", gpu) << 20;
    const char *profile = instance(gpu) ? profile_of(gpu) : NULL;
    if (profile) memory->total = (1024ull * atoi(strstr(profile, "g.") + 2) - SLICE_RESERVE_MIB) << 20;
    memory->used = (unsigned long long)number("USED_MIB", "0", gpu) << 20;
    memory->free = memory->total - memory->used;
    return memory->total ? SUCCESS : NOT_SUPPORTED;
}

/* The bus at the far end of a link, or 0 if the link is down. */
static unsigned remote_bus(device gpu, unsigned link) {
    unsigned island = number("NVLINK", "0", gpu);
    if (island == 0) return 0;
    link -= number("BLIND_LINKS", "0", gpu);
    if (number("NVSWITCH", "0", gpu)) return FIRST_SWITCH_BUS + island;
    for (device other = 1; other <= gpu_count(); other++)
        if (other != gpu && number("NVLINK", "0", other) == island && link-- == 0)
            return bus_of(other);
    return 0;
}

int nvmlDeviceGetNvLinkState(device gpu, unsigned link, unsigned *active) {
    if (link >= MAX_LINKS) return INVALID_ARGUMENT;
    *active = link < number("BLIND_LINKS", "0", gpu) || remote_bus(gpu, link) != 0;
    return number("NVLINK", "0", gpu) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(device gpu, unsigned link, pci_info *info) {
    if (link < number("BLIND_LINKS", "0", gpu)) return NOT_SUPPORTED;
    unsigned bus = remote_bus(gpu, link);
    return bus ? describe_bus(bus, info) : NOT_SUPPORTED;
}

static int report(const char *name, const char *fallback, device gpu, unsigned *value) {
    if (reach(gpu)) return GPU_IS_LOST;
    *value = number(name, fallback, gpu);
    return (int)*value == UNSUPPORTED ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMigMode(device gpu, unsigned *current, unsigned *pending) {
    *pending = 0;
    return report("MIG", "-1", gpu, current);
}

int nvmlDeviceGetMaxMigDeviceCount(device gpu, unsigned *count) {
    *count = MAX_SLICES;
    return reach(gpu);
}

int nvmlDeviceGetMigDeviceHandleByIndex(device gpu, unsigned index, device *slice) {
    *slice = gpu | (index + 1) << SLICE_SHIFT;
    return profile_of(*slice) ? reach(gpu) : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(device slice, unsigned *id) {
    *id = instance(slice);
    return *id ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeInstanceId(device slice, unsigned *id) {
    *id = 0;
    return instance(slice) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryAffinity(device gpu, unsigned words, unsigned long *nodes, unsigned scope) {
    nodes[0] = 1ul << number("NUMA", "0", gpu);
    return reach(gpu);
}

int nvmlDeviceGetComputeMode(device gpu, unsigned *mode) {
    return report("COMPUTE_MODE", "0", gpu, mode);
}

static int describe_fabric(device gpu, fabric_info *info) {
    unsigned state = 0;
    int status = report("FABRIC", "0", gpu, &state);
    *info = (fabric_info){.status = number("FABRIC_ERROR", "0", gpu), .state = state};
    return status;
}

#ifndef NEW_DRIVER
int nvmlDeviceGetGpuFabricInfo(device gpu, fabric_info *info) { return describe_fabric(gpu, info); }
#endif

int nvmlDeviceGetGpuFabricInfoV(device gpu, fabric_info_v2 *info) {
    if (info->version != (sizeof *info | 2 << 24)) return VERSION_MISMATCH;
    return describe_fabric(gpu, &info->first_form);
}

/* The call succeeds even if no field does. */
int nvmlDeviceGetFieldValues(device gpu, int count, field_value *values) {
    for (field_value *it = values; it < values + count; it++) {
        it->type = UNSIGNED_INT;
        it->status = NOT_SUPPORTED;
        if (it->field == RECOVERY_ACTION_FIELD) it->status = report("RECOVERY", "-1", gpu, &it->value.number);
    }
    return reach(gpu);
}

#endif
