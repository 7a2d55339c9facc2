// What Python may call. Each kernel takes a struct of arguments and a number of rows.
//
// `structs.py` reads this file to build its ctypes, so a field is declared only here. Keep to one
// field a line, each a pointer, an int64_t, a double or a struct from further up. Strides count
// elements, not bytes. `kernels/ops.py` and `kernels/reference.py` say what each one computes.
//
// No kernel's result for a row depends on the other rows or on the number of threads.
#pragma once

#include <stdint.h>

// INT8 is only for quantised scales, and the last two only for a cache.
enum { FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8_E4M3, FLOAT8_E5M2 };

typedef struct {
    void *data;  // NULL where a matrix is optional and absent
    int64_t dtype;
    int64_t columns;
    int64_t stride;
} Matrix;

// ---- pool.c

typedef struct {
    void *kernel;
    const void *arguments;
    const int64_t *rows;  // read when the call runs, so that one list of calls serves any batch
} Call;

// Runs the calls in order. Callers from several threads take turns. It returns 0, or else the
// bytes of scratch memory that a call could not get: that call is unfinished, and was the last.
int64_t run_calls(const Call *calls, int64_t count, int64_t threads);

// ---- pack.c

enum { UNQUANTIZED, UINT4, UINT5, UINT6, UINT8, FP4, FP8 };

// How a weight is quantised, as in `kernels/quantized.py`. All zeros if it is not.
typedef struct {
    int64_t element;
    int64_t group;
    int64_t scale_dtype;
    int64_t zeros;
    int64_t offsets;
    int64_t super_blocks;
    const int32_t *order;  // [inputs], or NULL
} Form;

// A weight matrix cut into panels, in the order in which `matmul.c` reads it.
typedef struct {
    void *panels;
    const float *scales;  // [outputs], or NULL: a quantised weight's row scales
    int64_t storage;      // the type of float weights, which may be narrower than the activations'
    int64_t outputs;
    int64_t inputs;  // its columns, which under an order may be more than x has
    Form form;
} PackedWeight;

int64_t packed_bytes(const PackedWeight *weight);

typedef struct {
    Matrix weight;
    int32_t *inexact;  // gains the bit 1 << dtype for each 16-bit type that would change a value
} CheckStorage;
void check_storage(const CheckStorage *, int64_t rows);

typedef struct {
    Matrix weight;
    PackedWeight packed;
} Pack;
void pack(const Pack *, int64_t rows);

// ---- quantized_pack.c

// The contiguous tensors of a `QuantizedMatrix`, each NULL if the form has none.
typedef struct {
    const void *codes;
    const void *scales;
    const void *zeros;
    const void *offsets;
    const void *super_scales;
    const void *super_offsets;
    PackedWeight packed;
} PackQuantized;
void pack_quantized(const PackQuantized *, int64_t rows);

// ---- matmul.c

typedef struct {
    Matrix x;
    PackedWeight weight;
    const float *bias;  // or NULL
    Matrix out;
} Linear;
void linear(const Linear *, int64_t rows);

// Several weights, with their outputs side by side.
typedef struct {
    Matrix x;
    const PackedWeight *weights;  // [count]
    int64_t count;
    const float *bias;  // or NULL
    Matrix out;
} JoinedLinear;
void joined_linear(const JoinedLinear *, int64_t rows);

// ---- routing.c

typedef struct {
    Matrix logits;
    int64_t top_k;
    int64_t sigmoid;
    const float *choice_bias;  // or NULL
    int64_t groups;
    int64_t top_groups;
    int64_t renormalize;
    double scale;
    const float *expert_scales;  // or NULL
    int32_t *ids;                // [rows, top_k]
    float *weights;              // [rows, top_k]
} Route;
void route(const Route *, int64_t rows);

// ---- experts.c

typedef struct {
    Matrix x;
    const int32_t *ids;    // [rows, top_k]
    const float *weights;  // the same
    int64_t top_k;
    const PackedWeight *gate_up;  // [count]
    const PackedWeight *down;     // [count]
    const float *gate_up_bias;    // [count, outputs], or NULL
    const float *down_bias;       // the same
    int64_t activation;
    double alpha;
    double limit;  // unless it is 0, these two are a `Clamp`, in place of `activation`
    int64_t first;
    int64_t count;
    Matrix out;
} Experts;
void experts(const Experts *, int64_t rows);

// ---- layers.c

typedef struct {
    Matrix table;
    int64_t first;
    int64_t count;
    const int32_t *ids;
    Matrix out;
} Embed;
void embed(const Embed *, int64_t rows);

// out = x * factor + y
typedef struct {
    Matrix x;
    double factor;
    Matrix y;  // optional
    Matrix out;
} ScaleAdd;
void scale_add(const ScaleAdd *, int64_t rows);

typedef struct {
    Matrix x;  // changed in place
    double cap;
} SoftCap;
void soft_cap(const SoftCap *, int64_t rows);

typedef struct {
    Matrix x;
    Matrix residual;  // optional
    Matrix weight;
    double eps;
    Matrix total;  // x + residual; x itself when there is no residual
    Matrix out;
} RmsNorm;
void rms_norm(const RmsNorm *, int64_t rows);

typedef struct {
    Matrix first;
    Matrix second;
    double first_factor;
    double second_factor;
    float *sums;  // [rows, 2]
} SumSquares;
void sum_squares(const SumSquares *, int64_t rows);

enum { SILU, GELU_TANH, SIGMOID };

typedef struct {
    Matrix gate;  // as wide as x, or one column
    Matrix x;
    int64_t activation;
    Matrix out;
} ActAndMul;
void act_and_mul(const ActAndMul *, int64_t rows);

// ---- table.c

// As `embed`, from a packed table.
typedef struct {
    PackedWeight table;
    int64_t first;
    const int32_t *ids;
    Matrix out;
} LookUp;
void look_up(const LookUp *, int64_t rows);

// ---- cache.c

// Within a block, each head's keys are transposed: see `attention_chunk.c` for why.
// A latent cache is [blocks, block_size, key_dim]. There `values` is `keys`: a value is the start
// of its key, and all the KV heads are one.
typedef struct {
    void *keys;    // [blocks, kv_heads, key_dim, block_size]
    void *values;  // [blocks, kv_heads, block_size, value_dim]
    int64_t dtype;
    const float *scales;  // of a float8 cache: [2, kv_heads], or [2] if it is latent
    int64_t block_stride;
    int64_t kv_heads;
    int64_t block_size;
    int64_t key_dim;
    int64_t value_dim;
} Cache;

typedef struct {
    Matrix keys;
    Matrix values;
    Cache cache;
    const int64_t *slot_mapping;
} Store;
void store(const Store *, int64_t rows);

typedef struct {
    Matrix queries;  // they and the keys are rotated in place
    Matrix cos_sin;
    int64_t apart;      // from an element to the one that it turns with
    Matrix query_norm;  // optional
    Matrix key_norm;    // optional
    int64_t norms_values;
    double eps;
    const float *mean_squares;  // [rows, 2], or NULL
    const float *query_scales;  // [positions], or NULL
    const int32_t *positions;
    Store store;  // its values may be its keys, and both may have no columns
} RopeAndStore;
void rope_and_store(const RopeAndStore *, int64_t rows);

// ---- attention.c

typedef struct {
    Matrix queries;       // [rows, heads * key_dim], or heads * value_dim with a latent cache
    Matrix rope_queries;  // with a latent cache, the part of each query past `value_dim`
    Cache cache;
    int64_t requests;  // at most: those that start at `rows` or later are not looked at
    const int32_t *query_start_loc;
    const int32_t *seq_lens;
    const int32_t *block_tables;
    int64_t block_table_stride;
    double scale;
    int64_t window;      // 0 for none
    double softcap;      // 0 for none
    const float *sinks;  // [heads], or NULL
    Matrix out;
} Attention;
void attention(const Attention *, int64_t rows);

// ---- latent.c

// Columns of a matrix, a run for each head.
typedef struct {
    Matrix first;
    int64_t count;
    int64_t stride;
} Heads;

typedef struct {
    Heads x;
    const PackedWeight *weights;  // [x.count]
    Matrix out;
} HeadLinear;
void head_linear(const HeadLinear *, int64_t rows);

typedef struct {
    Heads queries;
    Matrix compressed;
    Matrix norm_weight;
    double eps;
    Matrix cos_sin;  // float32
    int64_t interleaved;
    const int32_t *positions;
    Cache cache;
    const int64_t *slot_mapping;
    Matrix out;
} LatentRopeAndStore;
void latent_rope_and_store(const LatentRopeAndStore *, int64_t rows);

// ---- delta_net.c

// The requests of a step, as a layer with recurrent state sees them.
typedef struct {
    int64_t requests;  // at most: those that begin past the rows are left out
    const int32_t *query_start_loc;
    const int32_t *seq_lens;
    const int32_t *slots;
} StateBatch;

// SiLU follows it. A padding token's row is left unwritten.
typedef struct {
    Matrix x;
    Matrix weight;
    int64_t taps;
    float *ring;  // [slots, ring_size, channels]
    int64_t ring_size;
    int64_t ring_stride;
    StateBatch batch;
    Matrix out;
} CausalConv;
void causal_conv(const CausalConv *, int64_t rows);

// The gated norm follows it. Each stride is from one slot to the next.
typedef struct {
    Matrix mixed;  // queries, keys and values
    Matrix gates;
    Matrix betas;
    Matrix steps;
    int64_t key_heads;
    int64_t value_heads;
    int64_t key_dim;
    int64_t value_dim;
    const float *rates;
    const float *step_bias;
    const float *norm;
    double eps;
    double key_eps;
    int64_t lag;
    float *state;
    int64_t state_stride;
    float *updates;
    int64_t updates_stride;
    int32_t *applied;
    int64_t applied_stride;
    StateBatch batch;
    Matrix out;
} DeltaRule;
void delta_rule(const DeltaRule *, int64_t rows);

// ---- sampling.c

typedef struct {
    const float *temperatures;
    const int32_t *top_ks;
    const float *top_ps;
    const float *min_ps;
    const int64_t *seeds;
    const int32_t *choices;
} SamplingSettings;

typedef struct {
    Matrix logits;
    SamplingSettings settings;
    const int32_t *positions;
    int32_t *token_ids;
} Sample;
void sample(const Sample *, int64_t rows);

// Gives, in place of the token, the lowest logit that sampling would keep.
typedef struct {
    Sample sample;
    float *lowest;
} Cutoffs;
void cutoffs(const Cutoffs *, int64_t rows);

// ---- batch.c: `kernels/step.py` describes these structs and the ones for choose.c

typedef struct {
    int32_t *memory;
    int32_t *length;
    const int64_t *pairs;
} ApplyWrites;
void apply_writes(const ApplyWrites *, int64_t rows);

typedef struct {
    int32_t *tokens;  // [rows, max_len]
    int32_t *computed;
    int32_t *drafted;
    const int32_t *block_tables;  // [groups, rows, max_blocks]
    const int32_t *rope_shifts;
    int64_t groups;
    int64_t rows;
    int64_t max_len;
    int64_t max_blocks;
} RequestTable;

typedef struct {
    const int32_t *rows;
    const int32_t *offsets;
    const int32_t *drafts;
    const int32_t *query_start_loc;
} Requests;

// The rows of these two are the requests.
typedef struct {
    RequestTable table;
    const int32_t *rows;
    const int32_t *wanted;
    int64_t shortest;
    int64_t longest;
    int64_t look_back;
} DraftNgrams;
void draft_ngrams(const DraftNgrams *, int64_t rows);

typedef struct {
    RequestTable table;
    int64_t block_size;
    Requests requests;
    int64_t drafting;
    int32_t *token_ids;
    int32_t *positions;
    int32_t *seq_lens;
    int64_t *slot_mappings;  // [groups, max_tokens]
    int32_t *block_tables;   // [groups, max_requests, max_blocks]
    int64_t max_tokens;
    int64_t max_requests;
    int64_t max_blocks;
} BuildBatch;
void build_batch(const BuildBatch *, int64_t rows);

// ---- choose.c

typedef struct {
    int64_t width;  // of the lists
    const int32_t *prompt_lens;
    const int32_t *logprob_counts;
    const int32_t *logprob_id_counts;
    const int32_t *logprob_ids;
    const int32_t *bias_counts;
    const int32_t *bias_ids;
    const float *biases;
    const int32_t *min_lens;
    const int32_t *stop_counts;
    const int32_t *stop_ids;
    const int32_t *bad_counts;
    const int32_t *bad_ids;
    const int32_t *bad_lens;
    const int32_t *restricted;
    const int32_t *allowed;
    const int32_t *penalised;
    const float *penalties;
} LogitSettings;

typedef struct {
    const int32_t *rows;
    const int32_t *offsets;
    const int32_t *spans;
    int32_t *result_indices;
    const int32_t *tokens;
} Samples;

typedef struct {
    const int32_t *indices;  // NULL if there is no mask at all
    const int32_t *words;
} Bitmask;

// Its rows are the samples.
typedef struct {
    Matrix logits;
    RequestTable table;
    SamplingSettings draws;
    LogitSettings settings;
    Samples samples;
    Bitmask bitmask;
    int64_t drafting;
    int32_t *token_ids;
    Matrix logprobs;
} Choose;
void choose(const Choose *, int64_t rows);

// ---- lora.c: `kernels/lora.py` describes these

typedef struct {
    int32_t *lanes;  // of a vector, on which the layout of a pair depends
} CountLanes;
void count_lanes(const CountLanes *, int64_t rows);

typedef struct {
    const int32_t *row_slots;
    int64_t requests;  // at most: it stops at the one that holds the last token
    const int32_t *rows;
    const int32_t *query_start_loc;
    int32_t *out;
} FindSlots;
void find_slots(const FindSlots *, int64_t rows);

typedef struct {
    int64_t slots;
    int32_t *order;
    int32_t *starts;
} SortedTokens;

typedef struct {
    const int32_t *token_slots;
    const int32_t *picks;  // or NULL
    SortedTokens tokens;
} SortBySlot;
void sort_by_slot(const SortBySlot *, int64_t rows);

typedef struct {
    Matrix x;
    const int32_t *ids;  // in place of x, or NULL
    int64_t inputs;
    const void *memory;
    int64_t slot_bytes;
    int64_t first_entry;
    int64_t segments;
    const int32_t *bounds;
    SortedTokens tokens;
    Matrix out;
} AddLora;
void add_lora(const AddLora *, int64_t rows);

// ---- encoder_layers.c

typedef struct {
    Matrix x;  // changed in place
    Matrix residual;
    Matrix weight;
    Matrix bias;
    double eps;
} LayerNorm;
void layer_norm(const LayerNorm *, int64_t rows);

typedef struct {
    Matrix x;  // changed in place
    int64_t approximate;
} Gelu;
void gelu(const Gelu *, int64_t rows);

// ---- encoder_attention.c

// Its rows are the queries, and there are as many texts as it takes to reach them all.
typedef struct {
    Matrix queries;
    Matrix keys;
    Matrix values;
    int64_t heads;
    const int32_t *query_starts;  // [texts + 1]
    const int32_t *key_starts;    // the same
    Matrix out;
} EncoderAttention;
void encoder_attention(const EncoderAttention *, int64_t rows);
