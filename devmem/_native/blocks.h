// A block, and the ordered index in which free blocks are searched for the best fit.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <set>
#include <tuple>
#include <vector>

#include "linked_list.h"

struct Block;

// Smallest first. Among equals the oldest segment wins, so that the newer ones can fall idle.
struct ByFit {
    using is_transparent = void;
    bool operator()(const Block *a, const Block *b) const;
    bool operator()(const Block *block, size_t size) const;
};

using BlockSet = std::set<Block *, ByFit>;

struct Block {
    size_t size = 0;
    size_t offset = 0;
    size_t surplus = 0;  // While a whole segment is in use: the bytes that its request did not ask for.
    uint64_t segment_number = 0;
    void *segment = nullptr;
    Block *before = nullptr;  // Its neighbours in the segment.
    Block *after = nullptr;

    void *free_list = nullptr;  // Null while the block is in use.
    bool binned = false;
    Block *below = nullptr;  // The next block in its bin, or in the pool's stack of spare structs.
    uint64_t stamp = 0;      // When it joined its free list, on that list's clock.
    Link age;

    // A block brings its own tree node, so that adding it to an index allocates nothing and cannot fail.
    BlockSet::node_type node;
    BlockSet::iterator position;
    size_t size_class = 0;

    Block() {
        age.owner = this;
        BlockSet scratch{this};
        node = scratch.extract(scratch.begin());
    }
};

inline bool ByFit::operator()(const Block *a, const Block *b) const {
    if (a->size != b->size) return a->size < b->size;
    return std::tie(a->segment_number, a->offset) < std::tie(b->segment_number, b->offset);
}

inline bool ByFit::operator()(const Block *block, size_t size) const { return block->size < size; }

inline bool fits_better(const Block *a, const Block *b) { return ByFit()(a, b); }

// The base-2 logarithm in eighths, rounded down. The exponent and first bits of a double are just that.
inline size_t log2_in_eighths(uint64_t value) {
    double number = (double)value;
    uint64_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    return (bits >> 49) - 1023 * 8;
}

// The free blocks of one size class, in order of fit. Most classes have one block at most, so the first is
// kept out of the tree.
struct SizeClass {
    Block *first = nullptr;
    BlockSet rest;

    void add(Block *block) {
        if (!first || fits_better(block, first)) std::swap(first, block);
        if (block) block->position = rest.insert(rest.end(), std::move(block->node));
    }

    void remove(Block *block) {
        // If the first goes, the next takes its place, and so is the one that leaves the tree.
        if (block == first) block = first = after(first);
        if (block) block->node = rest.extract(block->position);
    }

    Block *smallest(size_t size) const {
        return !first || first->size >= size ? first : at(rest.lower_bound(size));
    }

    Block *after(Block *block) const { return at(block == first ? rest.begin() : std::next(block->position)); }
    Block *at(BlockSet::iterator position) const { return position == rest.end() ? nullptr : *position; }
};

// Free blocks in order of fit. They are spread over size classes, eight for each doubling of size. A bitmap
// says which classes have any.
class FreeIndex {
  public:
    static constexpr size_t MAX_CLASSES = 256;

    // Call it once, before any other method. An index that will hold few blocks needs only one class.
    void set_class_count(size_t count) { classes.resize(count); }

    void add(Block *block) {
        size_t index = block->size_class = class_of(block->size);
        classes[index].add(block);
        occupied[index / 64] |= uint64_t{1} << index % 64;
    }

    void remove(Block *block) {
        size_t index = block->size_class;
        classes[index].remove(block);
        occupied[index / 64] ^= uint64_t{!classes[index].first} << index % 64;
    }

    Block *smallest(size_t size) const {
        size_t index = class_of(size);
        Block *found = classes[index].smallest(size);
        return found ? found : first_above(index);
    }

    Block *next(Block *block) const {
        Block *found = classes[block->size_class].after(block);
        return found ? found : first_above(block->size_class);
    }

  private:
    size_t class_of(size_t size) const {
        size_t above_64_bytes = log2_in_eighths(std::max(size, size_t{64})) - log2_in_eighths(64);
        return std::min(above_64_bytes, classes.size() - 1);
    }

    Block *first_above(size_t index) const {
        for (size_t first = index + 1; first < classes.size(); first = (first | 63) + 1) {
            if (uint64_t bits = occupied[first / 64] >> first % 64) {
                uint64_t lowest_bit = bits & (~bits + 1);
                return classes[first + log2_in_eighths(lowest_bit) / 8].first;
            }
        }
        return nullptr;
    }

    std::vector<SizeClass> classes;
    uint64_t occupied[MAX_CLASSES / 64] = {};
};
