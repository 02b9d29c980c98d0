/* A stand-in for NVIDIA's management library, so that tests run Tender's real loading code.
 *
 *     cc -shared -fPIC -o DIR/libnvidia-ml.so.1 nvml.c
 *     LD_LIBRARY_PATH=DIR NVML_STAND_IN_GPUS=4 tender agent ...
 *
 * Each variable below starts with NVML_STAND_IN_. Lists are separated by commas and have one item
 * per GPU, in index order; a list that is too short repeats its last item.
 *
 *   GPUS         How many GPUs, up to 64. Default 2.
 *   MINORS       Device minors. Default: the indexes in reverse. Give one for every GPU.
 *   MODELS       Model names. Default "NVIDIA H100 80GB HBM3".
 *   MEM_MIB      Memory sizes; 0 means that the GPU reports none. Default 81559.
 *   UUID_PREFIX  A UUID is this, a dash and the index. Default "GPU-stand-in".
 *   NVLINK       Island numbers: GPUs with the same one are linked; 0 means no link. Default 0.
 *   NVSWITCH     If 1, each island's links go to a switch instead of from GPU to GPU.
 *   PCIE_SWITCH  PCIe switch numbers; 0 means none. Default 0.
 *   NUMA         NUMA node numbers. Default 0.
 *   LOST         If 1, that GPU has fallen off the bus. Default 0.
 *   INIT_ERROR   The code with which initialisation fails, such as 9 (driver not loaded) or
 *                18 (driver and library differ). Default 0, success.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, GPU_IS_LOST = 15 };
enum { TOPOLOGY_SINGLE = 10, TOPOLOGY_NODE = 40, TOPOLOGY_SYSTEM = 50 };
enum { MAX_GPUS = 64, MAX_LINKS = 18, FIRST_GPU_BUS = 0x10, FIRST_SWITCH_BUS = 0x80 };

/* A handle is the GPU's index plus one, so that it is never null. */
typedef uintptr_t device;

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} pci_info;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} memory_info;

static const char *setting(const char *name, const char *fallback) {
    char variable[64];
    snprintf(variable, sizeof variable, "NVML_STAND_IN_%s", name);
    const char *value = getenv(variable);
    return value && *value ? value : fallback;
}

static const char *item(const char *list, device gpu) {
    for (const char *comma; gpu > 1 && (comma = strchr(list, ',')); gpu--) list = comma + 1;
    return list;
}

static unsigned number(const char *name, const char *fallback, device gpu) {
    return (unsigned)atoi(item(setting(name, fallback), gpu));
}

static unsigned gpu_count(void) {
    unsigned count = number("GPUS", "2", 1);
    return count < MAX_GPUS ? count : MAX_GPUS;
}

static int describe_bus(unsigned bus, pci_info *info) {
    *info = (pci_info){.bus = bus};
    snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", bus);
    return SUCCESS;
}

/* The bus at the far end of a link, or 0 if the link is down. */
static unsigned remote_bus(device gpu, unsigned link) {
    unsigned island = number("NVLINK", "0", gpu);
    if (island == 0) return 0;
    if (number("NVSWITCH", "0", gpu)) return FIRST_SWITCH_BUS + island;
    for (device other = 1; other <= gpu_count(); other++)
        if (other != gpu && number("NVLINK", "0", other) == island && link-- == 0)
            return FIRST_GPU_BUS + other;
    return 0;
}

int nvmlInit_v2(void) { return (int)number("INIT_ERROR", "0", 1); }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "550.0-stand-in");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *gpu) {
    if (index >= gpu_count()) return INVALID_ARGUMENT;
    *gpu = index + 1;
    return number("LOST", "0", *gpu) ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetIndex(device gpu, unsigned *index) {
    *index = gpu - 1;
    return SUCCESS;
}

int nvmlDeviceGetUUID(device gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "%s-%u", setting("UUID_PREFIX", "GPU-stand-in"), (unsigned)gpu - 1);
    return SUCCESS;
}

int nvmlDeviceGetMinorNumber(device gpu, unsigned *minor) {
    *minor = setting("MINORS", NULL) ? number("MINORS", NULL, gpu) : gpu_count() - gpu;
    return SUCCESS;
}

int nvmlDeviceGetName(device gpu, char *name, unsigned size) {
    const char *model = item(setting("MODELS", "NVIDIA H100 80GB HBM3"), gpu);
    snprintf(name, size, "%.*s", (int)strcspn(model, ","), model);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(device gpu, memory_info *memory) {
    memory->total = memory->free = (unsigned long long)number("MEM_MIB", "81559", gpu) << 20;
    return memory->total ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetPciInfo_v3(device gpu, pci_info *info) {
    return describe_bus(FIRST_GPU_BUS + gpu, info);
}

int nvmlDeviceGetNvLinkState(device gpu, unsigned link, unsigned *active) {
    if (link >= MAX_LINKS) return INVALID_ARGUMENT;
    *active = remote_bus(gpu, link) != 0;
    return number("NVLINK", "0", gpu) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(device gpu, unsigned link, pci_info *info) {
    unsigned bus = remote_bus(gpu, link);
    return bus ? describe_bus(bus, info) : NOT_SUPPORTED;
}

int nvmlDeviceGetTopologyCommonAncestor(device a, device b, unsigned *level) {
    unsigned pcie_switch = number("PCIE_SWITCH", "0", a);
    if (pcie_switch && pcie_switch == number("PCIE_SWITCH", "0", b))
        *level = TOPOLOGY_SINGLE;
    else
        *level = number("NUMA", "0", a) == number("NUMA", "0", b) ? TOPOLOGY_NODE : TOPOLOGY_SYSTEM;
    return SUCCESS;
}
