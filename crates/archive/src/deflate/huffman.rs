//! Building Huffman codes.

use super::bits::Code;

const MAX_SYMBOLS: usize = 288;

/// The lengths, at most `max_len`, of a complete code for the symbols that occur. At least two must.
pub fn code_lengths<const N: usize>(counts: &[u32; N], max_len: usize) -> [u8; N] {
    const SYMBOL_BITS: u32 = 9;
    let (mut leaves, mut used) = ([0u32; N], 0);
    for (symbol, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        leaves[used] = count.min(u32::MAX >> SYMBOL_BITS) << SYMBOL_BITS | symbol as u32;
        used += 1;
    }
    let rarest_first = &mut leaves[..used];
    rarest_first.sort_unstable();

    let mut per_length = [0u32; 16];
    for &depth in &tree_depths(rarest_first.iter().map(|leaf| leaf >> SYMBOL_BITS))[..used] {
        per_length[usize::from(depth).min(max_len)] += 1;
    }
    // Cutting the deepest leaves short overfills the code. Each round pairs one of them with a shallower leaf.
    let fill: u32 = (1..=max_len).map(|len| per_length[len] << (max_len - len)).sum();
    for _ in 1 << max_len..fill {
        let shallower = (1..max_len).rfind(|&len| per_length[len] > 0).expect("the symbols fit in max_len bits");
        per_length[max_len] -= 1;
        per_length[shallower] -= 1;
        per_length[shallower + 1] += 2;
    }

    let mut lens = [0; N];
    let longest_first = (1..=max_len).rev().flat_map(|len| std::iter::repeat_n(len as u8, per_length[len] as usize));
    for (leaf, len) in rarest_first.iter().zip(longest_first) {
        lens[(leaf % (1 << SYMBOL_BITS)) as usize] = len;
    }
    lens
}

/// The depth of each leaf in Huffman's tree, from rising weights.
fn tree_depths(leaf_weights: impl ExactSizeIterator<Item = u32>) -> [u8; 2 * MAX_SYMBOLS] {
    let leaves = leaf_weights.len();
    let (mut weights, mut parents) = ([0; 2 * MAX_SYMBOLS], [0u16; 2 * MAX_SYMBOLS]);
    weights.iter_mut().zip(leaf_weights).for_each(|(slot, weight)| *slot = weight);
    // Inner nodes are made in rising weight too, so the lightest node heads one of two queues.
    let (mut next_leaf, mut next_inner, root) = (0, leaves, 2 * leaves - 2);
    for node in leaves..=root {
        for _ in 0..2 {
            let leaf_is_lighter =
                next_leaf < leaves && (next_inner == node || weights[next_leaf] <= weights[next_inner]);
            let child = if leaf_is_lighter { next_leaf } else { next_inner };
            next_leaf += usize::from(leaf_is_lighter);
            next_inner += usize::from(!leaf_is_lighter);
            weights[node] += weights[child];
            parents[child] = node as u16;
        }
    }
    let mut depths = [0; 2 * MAX_SYMBOLS];
    for node in (0..root).rev() {
        depths[node] = depths[usize::from(parents[node])] + 1;
    }
    depths
}

/// The canonical codes with these lengths, in the order in which their bits are written.
pub fn codes<const N: usize>(lens: &[u8; N]) -> [Code; N] {
    let (mut per_length, mut next) = ([0u32; 16], [0u32; 16]);
    lens.iter().for_each(|&len| per_length[usize::from(len)] += 1);
    for len in 2..16 {
        next[len] = (next[len - 1] + per_length[len - 1]) << 1;
    }
    lens.map(|len| {
        let code = next[usize::from(len)];
        next[usize::from(len)] += 1;
        Code::new(code.reverse_bits().unbounded_shr(32 - u32::from(len)), len.into())
    })
}
