// Finds which bytes each op reads and writes, and asks Python about those that may be a race.
#include <torch/library.h>

#include <unordered_set>

#include "boxed.h"

namespace npu {
namespace {

// No backend uses this key, and including it shows a thread's CPU ops too.
constexpr auto kWatching = c10::DispatchKey::TESTING_ONLY_GenericMode;

// These are never destroyed, since ops run during exit too, and uses point to the texts.
auto& interned_texts = *new std::unordered_set<std::string>;
auto& pinned_uses = *new std::map<int64_t, Uses>;
auto& work_moments = *new std::map<int64_t, Moment>;
std::atomic<int64_t> ops_with_lines{0};

// Returns a pointer to the text that stays valid for as long as the process lives.
const std::string* interned(const Source& text) {
  if (!text) return nullptr;
  std::lock_guard lock(uses_mutex);
  return &*interned_texts.insert(*text).first;
}

struct Owner {
  Block* block = nullptr;
  Uses* uses = nullptr;
  int64_t id = 0, offset = 0;
};

// Returns the block that owns a device tensor's bytes, what keeps their uses, and where the
// tensor's storage starts in that.
Owner owner_of(const at::Tensor& tensor) {
  Block* block = block_of(tensor.storage());
  const int64_t offset = block && block->lender ? block->lender_offset : 0;
  if (block && block->lender) block = block_of(block->lender);
  if (!block) return {};
  const Slice* slice = slice_of(block->bytes);
  if (!slice || !slice->is_captured) return {block, &block->uses, block->id, offset};
  return {block, &slice->segment->uses, slice->segment->id, slice->offset + offset};
}

// Sets the bytes of a use to those that the tensor covers, in a storage that starts at `offset`.
void set_span(Use& use, const at::Tensor& tensor, int64_t offset) {
  const int64_t itemsize = tensor.itemsize();
  use.start = offset + tensor.storage_offset() * itemsize;
  if (tensor.is_contiguous() || tensor.is_non_overlapping_and_dense()) {
    use.end = use.start + tensor.numel() * itemsize;
    return;
  }
  use.end = use.start + itemsize;
  for (int64_t dimension = 0; dimension < tensor.dim(); ++dimension) {
    const int64_t size = tensor.size(dimension), step = tensor.stride(dimension) * itemsize;
    use.end += (size - 1) * step;
    use.steps.insert(use.steps.end(), {size, step});
  }
  use.steps.insert(use.steps.end(), {itemsize, 1});
}

bool has_bytes(const at::Tensor& tensor) { return tensor.has_storage() && tensor.numel(); }

// Checks an op on host tensors, which may be pinned, and then runs it.
void watch_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const bool is_view = schema.hasAnyAliasInfo() && !schema.is_mutable();
  const bool is_kernel =
      schema.name() == "aten::copy_" || op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  if (is_kernel && !is_view && !keys.has(c10::DispatchKey::PrivateUse1)) {
    Accesses accesses(schema.name(), kHost, /*blocking=*/true, /*with_pinned=*/true);
    accesses.add_arguments(schema, torch::jit::last(*stack, schema.arguments().size()));
    accesses.finish();
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatching), stack);
}

}  // namespace

DescribedUse describe_use(const Use& use) {
  const Source source = use.source ? Source(*use.source) : std::nullopt;
  const Span span{use.block, use.start, use.end, use.steps};
  return {*use.name, source, use.at.lane, span, use.writes, use.was_freed};
}

std::optional<Use> use_of_pinned(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !has_bytes(tensor)) return std::nullopt;
  const auto place = pinned_place(tensor.storage().data());
  if (!place) return std::nullopt;
  Use use{.block = -place->buffer};  // a `Span` of the log names a pinned buffer in this way
  set_span(use, tensor, place->offset);
  return use;
}

Accesses::Accesses(const std::string& name, Lane lane, bool blocking, bool with_pinned)
    : name_(&name), at_{lane, next_tick()}, blocking_(blocking), with_pinned_(with_pinned) {
  // A use that ends with its call is never the first of a race, so its line can be found later.
  if (blocking || (!with_pinned && ops_with_lines <= 0)) return;
  --ops_with_lines;
  source_ = interned(core().current_line());
}

Accesses::Accesses(const std::string& name, Moment at, const Source& source)
    : name_(interned(name)), source_(interned(source)), at_(at), is_work_(true) {}

Accesses::~Accesses() {
  const auto is_its_own = [&](const Use& use) { return use.at.tick == at_.tick; };
  for (const auto& argument : unfinished_arguments_) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!has_bytes(tensor)) return;
      Uses* on_device = tensor.is_privateuseone() ? owner_of(tensor).uses : nullptr;
      const auto pinned = with_pinned_ ? use_of_pinned(tensor) : std::nullopt;
      if (!on_device && !pinned) return;
      std::lock_guard lock(uses_mutex);
      Uses& uses = on_device ? *on_device : pinned_uses[-pinned->block];
      uses.erase(std::remove_if(uses.begin(), uses.end(), is_its_own), uses.end());
    });
  }
}

void Accesses::add(const at::Tensor& tensor, bool writes) {
  if (!tensor.defined() || !has_bytes(tensor)) return;
  Use use;
  const Owner owner = tensor.is_privateuseone() ? owner_of(tensor) : Owner();
  Block* const block = owner.block;
  if (tensor.is_privateuseone()) {
    if (!block) return;
    use.block = owner.id;
    set_span(use, tensor, owner.offset);
  } else if (auto pinned = with_pinned_ ? use_of_pinned(tensor) : std::nullopt) {
    use = std::move(*pinned);
  } else {
    return;
  }
  use.at = at_;
  use.name = name_;
  use.source = source_;
  use.writes = writes;
  if (logs_accesses) {
    (writes ? writes_ : reads_).push_back({use.block, use.start, use.end, use.steps});
  }
  if (!block && at_.lane != kHost && !writes) uploaded_.emplace_back(tensor, use);
  // The op itself is reported, with its line.
  if (!block && at_.lane == kHost && writes) write_past_uploads(use, [] {});
  std::lock_guard lock(uses_mutex);
  // torch's own hooks for DDP drop tensors that their callbacks use, which no program can mend.
  const bool is_recorded = is_work_ || (at_.lane.second > 0 && is_of_a_callback(at_.lane));
  if (block && is_recorded) note_recorded(*block, at_.lane);
  Uses& uses = block ? *owner.uses : pinned_uses[-use.block];
  add_use(uses, std::move(use), /*outlasts_the_call=*/!blocking_, suspects_);
}

bool Accesses::add_arguments(const c10::FunctionSchema& schema,
                             c10::ArrayRef<c10::IValue> arguments) {
  unfinished_arguments_ = arguments;
  for (size_t at = 0; at < arguments.size(); ++at) {
    each_tensor(arguments[at],
                [&](const at::Tensor& tensor) { add(tensor, is_written(schema.arguments()[at])); });
  }
  return judge();
}

// A result in a block that was there before is an argument, or a view of one.
void Accesses::add_results(c10::ArrayRef<c10::IValue> results) {
  for (const auto& result : results) {
    each_tensor(result, [&](const at::Tensor& tensor) {
      const Block* block = tensor.has_storage() ? block_of(tensor.storage()) : nullptr;
      if (block && block->id > last_block_before_) add(tensor, /*writes=*/true);
    });
  }
}

bool Accesses::judge() {
  bool is_undefined = false;
  for (const auto& [first, second] : suspects_) {
    is_undefined |= core().judge_uses(describe_use(first), describe_use(second));
  }
  suspects_.clear();
  return is_undefined;
}

void Accesses::finish() {
  unfinished_arguments_ = {};
  judge();
  for (const auto& [tensor, use] : uploaded_) watch_upload(tensor, use);
  if (!logs_accesses || is_work_ || (reads_.empty() && writes_.empty())) return;
  core().log_access(*name_, at_.lane, blocking_, reads_, writes_);
  if (with_pinned_) c10::impl::tls_set_dispatch_key_included(kWatching, true);
}

void make_undefined(torch::jit::Stack& results) {
  c10::impl::ExcludeDispatchKeyGuard below(above_the_kernel());
  const double nan = std::numeric_limits<double>::quiet_NaN();
  for (auto& result : results) {
    if (result.isDouble()) result = nan;
    each_tensor(result, [&](const at::Tensor& tensor) {
      if (tensor.is_floating_point() && tensor.layout() == c10::kStrided) tensor.fill_(nan);
    });
  }
}

void forget_pinned_uses(int64_t id) {
  std::lock_guard lock(uses_mutex);
  pinned_uses.erase(id);
}

void place_work(int64_t work, Lane lane, Clock clock) {
  const Moment at{lane, clock.at(lane)};
  set_clock(lane, std::move(clock));
  std::lock_guard lock(uses_mutex);
  work_moments[work] = at;
}

void note_work(int64_t work, const std::string& name, const Source& source, const Tensors& reads,
               const Tensors& writes) {
  std::unique_lock lock(uses_mutex);
  const auto placed = work_moments.extract(work);
  lock.unlock();
  TORCH_CHECK(placed, "npu_async: the work ", work, " has no place in the order");
  Accesses accesses(name, placed.mapped(), source);
  for (const auto& tensor : reads) accesses.add(tensor, /*writes=*/false);
  for (const auto& tensor : writes) accesses.add(tensor, /*writes=*/true);
  accesses.finish();
}

void note_host_read(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.is_cpu()) return;
  Accesses accesses(name, kHost, /*blocking=*/true, /*with_pinned=*/true);
  accesses.add(tensor, /*writes=*/false);
  accesses.finish();
}

void find_lines_of(int64_t ops) { ops_with_lines = ops; }

void start_logging_accesses() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "_", kWatching, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<watch_host>());
  logs_accesses = true;
}

}  // namespace npu
