// The study's BPF programs: a sink that counts packets, and the floor's redirection to AF_XDP.
// clang compiles this file at each run. It needs no headers.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

enum { BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_PERCPU_ARRAY = 6, BPF_MAP_TYPE_XSKMAP = 17 };
enum { XDP_DROP = 1, XDP_PASS = 2, TC_ACT_UNSPEC = -1, TC_ACT_SHOT = 2 };

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static u64 (*const bpf_ktime_get_ns)(void) = (void *)5;
static long (*const bpf_skb_load_bytes)(const void *skb, u32 at, void *to, u32 len) = (void *)26;
static long (*const bpf_redirect_map)(void *map, u64 key, u64 otherwise) = (void *)51;

struct map { u32 type, key_size, value_size, entries, flags; };
// The fields of `struct __sk_buff` that describe a GSO packet.
struct skb { u32 before[41], gso_segs, socket[2], gso_size; };
struct xdp_md { u32 data, data_end, data_meta, ingress_ifindex, rx_queue_index; };

// Offsets in an Ethernet frame with IPv4.
enum { ETHERTYPE = 12, LENGTH = 16, PROTOCOL = 23, DESTINATION = 30, HEADERS = 34 };
enum { UDP = 17, ESP = 50, IP_AND_UDP = 28 };

// These definitions match sink.rs.
enum { PASS, COUNT, COUNT_AND_STAMP };
enum { BUCKETS = 128, BUCKET_WIDTH = 16 };
struct counters { u64 packets[BUCKETS], latest_ns[BUCKETS]; };

SECTION("maps") struct map MODE = { BPF_MAP_TYPE_ARRAY, 4, 4, 1 };
SECTION("maps") struct map COUNTERS = { BPF_MAP_TYPE_PERCPU_ARRAY, 4, sizeof(struct counters), 1 };
SECTION("maps") struct map SOCKETS = { BPF_MAP_TYPE_XSKMAP, 4, 4, 1024 };

INLINE int is_ipv4(const u8 *frame)
{
	return frame[ETHERTYPE] == 0x08 && frame[ETHERTYPE + 1] == 0x00;
}

// Returns null if the frame is shorter than HEADERS.
INLINE const u8 *frame_of(struct xdp_md *context)
{
	const u8 *frame = (void *)(long)context->data;
	return frame + HEADERS <= (u8 *)(long)context->data_end ? frame : 0;
}

INLINE u32 ip_length(const u8 *frame)
{
	return frame[LENGTH] << 8 | frame[LENGTH + 1];
}

// Returns whether the packets were counted. ARP and the control connection always pass.
INLINE int count(const u8 *frame, u32 packets, u32 length)
{
	u32 first = 0;
	u32 *mode = bpf_map_lookup_elem(&MODE, &first);
	struct counters *counters = bpf_map_lookup_elem(&COUNTERS, &first);
	if (!mode || !counters || *mode == PASS || !is_ipv4(frame))
		return 0;
	if (frame[PROTOCOL] != UDP && frame[PROTOCOL] != ESP)
		return 0;
	u32 bucket = length / BUCKET_WIDTH & (BUCKETS - 1);
	counters->packets[bucket] += packets;
	if (*mode == COUNT_AND_STAMP)
		counters->latest_ns[bucket] = bpf_ktime_get_ns();
	return 1;
}

SECTION("classifier") int sink_tc(struct skb *skb)
{
	u8 frame[HEADERS];
	if (bpf_skb_load_bytes(skb, 0, frame, HEADERS))
		return TC_ACT_UNSPEC;
	u32 packets = 1, length = ip_length(frame);
	if (skb->gso_size) {
		packets = skb->gso_segs;
		length = IP_AND_UDP + skb->gso_size;
	}
	return count(frame, packets, length) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

SECTION("xdp") int sink_xdp(struct xdp_md *context)
{
	const u8 *frame = frame_of(context);
	return frame && count(frame, 1, ip_length(frame)) ? XDP_DROP : XDP_PASS;
}

// Redirects the packets for the two hosts of side.rs to an AF_XDP socket.
SECTION("xdp") int steer(struct xdp_md *context)
{
	const u8 *frame = frame_of(context);
	if (!frame || !is_ipv4(frame) || frame[DESTINATION] != 198 || frame[DESTINATION + 3] % 32 != 10)
		return XDP_PASS;
	return bpf_redirect_map(&SOCKETS, context->rx_queue_index, XDP_PASS);
}

SECTION("license") char LICENSE[] = "Dual MIT/GPL";
