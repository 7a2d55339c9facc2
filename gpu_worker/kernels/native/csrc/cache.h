// Where one head's keys and values lie in the paged KV cache.
#pragma once

#include "kv_float8.h"

// In elements from `cache->keys`. A key's elements are `block_size` apart.
INLINE int64_t key_offset(const Cache *cache, int64_t block, int64_t head, int64_t slot) {
    return block * cache->block_stride + head * cache->key_dim * cache->block_size + slot;
}

INLINE bool is_latent(const Cache *cache) { return cache->keys == cache->values; }

// In elements from `cache->values`. A value's elements are consecutive.
INLINE int64_t value_offset(const Cache *cache, int64_t block, int64_t head, int64_t slot) {
    if (is_latent(cache)) return block * cache->block_stride + slot * cache->key_dim;
    return block * cache->block_stride + (head * cache->block_size + slot) * cache->value_dim;
}

// What a stored element is multiplied by. Only a float8 cache has these.
INLINE float key_scale(const Cache *cache, int64_t head) {
    return cache->scales[is_latent(cache) ? 0 : head];
}
INLINE float value_scale(const Cache *cache, int64_t head) {
    return cache->scales[is_latent(cache) ? 0 : cache->kv_heads + head];
}

INLINE Span keys_of(const Cache *cache) { return (Span){cache->keys, cache->dtype}; }
INLINE Span values_of(const Cache *cache) { return (Span){cache->values, cache->dtype}; }
