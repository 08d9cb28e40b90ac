#include "formats/pytorch/pickle.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/errors.h"
#include "formats/pytorch/opcodes.h"

namespace shardkeep::pytorch {
namespace {

using Kind = Object::Kind;

/// Reads a file front to back, whose end need not be that of the pickle.
class Cursor {
 public:
  Cursor(const ReadableFile& file, std::int64_t start)
      : file_(file), start_(start), position_(start), buffered_from_(start) {}

  std::int64_t taken() const { return position_ - start_; }

  /// Valid until the next call.
  std::string_view take(std::uint64_t count) {
    if (count > static_cast<std::uint64_t>(file_.size() - position_)) {
      fail(ErrorCode::kCorrupt, "its pickle is cut short");
    }
    const auto length = static_cast<std::int64_t>(count);
    if (position_ + length > buffered_from_ + std::ssize(buffer_)) {
      check_limit("bytes in its pickle", taken() + length, kMaxPickleBytes);
      buffer_.resize(std::min(std::max(length, kReadBytes), file_.size() - position_));
      file_.read(buffered_from_ = position_, std::as_writable_bytes(std::span(buffer_)));
    }
    position_ += length;
    return std::string_view(buffer_).substr(position_ - length - buffered_from_, count);
  }

  template <typename T>
  T number() {
    T result = 0;
    const std::string_view bytes = take(sizeof result);
    std::memcpy(&result, bytes.data(), bytes.size());
    return result;
  }

  template <typename Length>
  std::string_view counted() {
    return take(number<Length>());
  }

  std::string line() {
    std::string text;
    for (char letter = 0; (letter = take(1)[0]) != '\n';) text += letter;
    return text;
  }

 private:
  static constexpr std::int64_t kReadBytes = 64 << 10;

  const ReadableFile& file_;
  const std::int64_t start_;
  std::int64_t position_;
  std::int64_t buffered_from_;
  std::string buffer_;
};

}  // namespace

/// Pickle's stack machine.
class Pickle::Machine {
 public:
  Machine(Pickle& pickle, const ReadableFile& file, std::int64_t offset)
      : pickle_(pickle), in_(file, offset) {}

  void run() {
    const auto next = [&] { return static_cast<Op>(in_.number<std::uint8_t>()); };
    for (Op op = next(); op != Op::kStop; op = next()) {
      Object* made = make_leaf(op);
      if (made == nullptr) made = make_branch(op);
      if (made != nullptr) {
        stack_.push_back(made);
      } else {
        change(op);
      }
      check_limit("objects in its pickle",
                  std::ssize(pickle_.objects_) + std::ssize(stack_) + std::ssize(marks_),
                  kMaxPickleObjects);
    }
    pickle_.root_ = pop();
    pickle_.length_ = in_.taken();
  }

 private:
  // These two return null if `op` is of another sort.

  Object* make_leaf(Op op) {
    switch (op) {
      case Op::kNone:
        return none_;
      case Op::kNewTrue:
        return add({Kind::kBool, 1});
      case Op::kNewFalse:
        return add({Kind::kBool, 0});
      case Op::kBinInt:
        return add({Kind::kInteger, in_.number<std::int32_t>()});
      case Op::kBinInt1:
        return small_integer(in_.number<std::uint8_t>());
      case Op::kBinInt2:
        return add({Kind::kInteger, in_.number<std::uint16_t>()});
      case Op::kInt:
      case Op::kLong:
        return decimal(in_.line());
      case Op::kLong1:
        return long_integer(in_.counted<std::uint8_t>());
      case Op::kLong4:
        return long_integer(in_.counted<std::uint32_t>());
      case Op::kBinFloat:
        return add({Kind::kFloat,
                    static_cast<std::int64_t>(__builtin_bswap64(in_.number<std::uint64_t>()))});
      case Op::kShortBinString:
      case Op::kShortBinUnicode:
        return with_text(Kind::kText, in_.counted<std::uint8_t>());
      case Op::kBinString:
      case Op::kBinUnicode:
        return with_text(Kind::kText, in_.counted<std::uint32_t>());
      case Op::kBinUnicode8:
        return with_text(Kind::kText, in_.counted<std::uint64_t>());
      case Op::kShortBinBytes:
        return with_text(Kind::kBytes, in_.counted<std::uint8_t>());
      case Op::kBinBytes:
        return with_text(Kind::kBytes, in_.counted<std::uint32_t>());
      case Op::kBinBytes8:
        return with_text(Kind::kBytes, in_.counted<std::uint64_t>());
      case Op::kByteArray8:
        return with_text(Kind::kByteArray, in_.counted<std::uint64_t>());
      case Op::kBinGet:
        return recall(in_.number<std::uint8_t>());
      case Op::kLongBinGet:
        return recall(in_.number<std::uint32_t>());
      case Op::kGlobal: {
        const std::string module = in_.line();
        return global(module, in_.line());
      }
      default:
        return nullptr;
    }
  }

  Object* make_branch(Op op) {
    switch (op) {
      case Op::kEmptyTuple:
        return empty_tuple_;
      case Op::kEmptyList:
        return add({Kind::kList});
      case Op::kEmptyDict:
        return add({Kind::kDict});
      case Op::kEmptySet:
        return add({Kind::kSet});
      case Op::kTuple1:
        return with_items(Kind::kTuple, pop(1));
      case Op::kTuple2:
        return with_items(Kind::kTuple, pop(2));
      case Op::kTuple3:
        return with_items(Kind::kTuple, pop(3));
      case Op::kTuple:
        return with_items(Kind::kTuple, pop_to_mark());
      case Op::kFrozenSet:
        return with_items(Kind::kFrozenSet, pop_to_mark());
      case Op::kReduce:
        return instance(Kind::kCall, pop(2));
      case Op::kNewObj:
        return instance(Kind::kNew, pop(2));
      case Op::kNewObjEx:  // As the earlier protocols put it.
        return instance(Kind::kCall,
                        {global("copyreg", "__newobj_ex__"), with_items(Kind::kTuple, pop(3))});
      case Op::kStackGlobal: {
        const Object::Items names = pop(2);
        return global(names[0]->string(), names[1]->string());
      }
      case Op::kBinPersId:
        pickle_.persistent_ids_.push_back(top());
        return with_items(Kind::kPersistent, pop(1));
      default:
        return nullptr;
    }
  }

  void change(Op op) {
    switch (op) {
      case Op::kProto:
        if (in_.number<std::uint8_t>() <= 5) return;
        fail(ErrorCode::kUnsupported, "its pickle has a protocol after 5");
      case Op::kFrame:
        in_.take(8);
        return;
      case Op::kMark:
        return marks_.push_back(stack_.size());
      case Op::kPop:
        pop();
        return;
      case Op::kPopMark:
        pop_to_mark();
        return;
      case Op::kMemoize:
        return remember(memo_.size());
      case Op::kBinPut:
        return remember(in_.number<std::uint8_t>());
      case Op::kLongBinPut:
        return remember(in_.number<std::uint32_t>());
      case Op::kAppend:
        return extend(Kind::kList, pop(1));
      case Op::kAppends:
        return extend(Kind::kList, pop_to_mark());
      case Op::kAddItems:
        return extend(Kind::kSet, pop_to_mark());
      case Op::kSetItem:
        return extend(Kind::kDict, pop(2));
      case Op::kSetItems:
        return extend(Kind::kDict, pop_to_mark());
      case Op::kBuild: {
        Object* state = pop();
        part_of_top(Object::kState) = state;
        return;
      }
      default:
        fail(ErrorCode::kCorrupt,
             "byte {} of its pickle, {:#04x}, is no instruction of protocols 1 to 5",
             in_.taken() - 1, static_cast<int>(op));
    }
  }

  [[noreturn]] void refuse() const {
    fail(ErrorCode::kCorrupt, "its pickle makes no sense at byte {}", in_.taken());
  }

  Object* add(Object object) { return &pickle_.objects_.emplace_back(std::move(object)); }
  Object* with_items(Kind kind, Object::Items items) {
    return add({kind, 0, {}, std::move(items)});
  }
  Object* with_text(Kind kind, std::string_view text, std::int64_t number = 0) {
    return add({kind, number, pickle_.texts_.emplace_back(text)});
  }

  Object* small_integer(std::uint8_t number) {
    Object*& shared = small_integers_[number];
    return shared != nullptr ? shared : shared = add({Kind::kInteger, number});
  }

  Object* long_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(std::int64_t)) return with_text(Kind::kBigInteger, bytes);
    std::int64_t number = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    bytes.copy(reinterpret_cast<char*>(&number), bytes.size());
    return add({Kind::kInteger, number});
  }

  /// Protocol 1 has truth values and integers of more than 32 bits so, as Python 2 had some.
  Object* decimal(std::string_view digits) {
    if (digits == "00" || digits == "01") return add({Kind::kBool, digits[1] - '0'});
    const bool is_negative = digits.starts_with('-');
    digits = digits.substr(is_negative ? 1 : 0);
    if (digits.ends_with('L')) digits.remove_suffix(1);
    check_limit("digits in an integer", std::ssize(digits), 4300);  // Python's own limit.
    if (digits.empty() || digits.find_first_not_of("0123456789") != digits.npos) refuse();
    std::string bytes(1, '\0');
    for (const char digit : digits) {
      int carry = digit - '0';
      for (char& byte : bytes) {
        carry += 10 * static_cast<std::uint8_t>(byte);
        byte = static_cast<char>(carry);
        carry >>= 8;
      }
      if (carry != 0 || (bytes.back() & 0x80) != 0) bytes += static_cast<char>(carry);
    }
    if (is_negative) negate(std::as_writable_bytes(std::span(bytes)));
    if (bytes.ends_with("\x80\xff")) bytes.pop_back();  // The least integer of its width.
    return long_integer(bytes);
  }

  Object* global(std::string_view module, std::string_view name) {
    check_limit("bytes in the name of a class", std::ssize(module) + std::ssize(name), 1024);
    return with_text(Kind::kGlobal, fmt::format("{}.{}", module, name), std::ssize(module));
  }

  Object* instance(Kind kind, Object::Items parts) {
    if (parts[Object::kArguments]->kind != Kind::kTuple) refuse();
    Object* made = with_items(kind, std::move(parts));
    if (made->name() == "copy_reg._reconstructor") return reconstruct(made);
    // Python 2 gave an OrderedDict its items as a list of pairs.
    if (made->name() == "collections.OrderedDict" && made->argument(0).kind == Kind::kList) {
      Object* pairs = add({Kind::kDict});
      for (const Object* pair : made->argument(0).items) {
        if (pair->sequence().size() != 2 || ++copied_pairs_ > in_.taken()) refuse();
        pairs->items.insert(pairs->items.end(), pair->sequence().begin(), pair->sequence().end());
      }
      made->items = {made->items[0], empty_tuple_, none_, none_, pairs};
    }
    return made;
  }

  /// Protocol 1 makes an instance from its class, its built-in base and its contents as that base.
  Object* reconstruct(Object* call) {
    const Object::Items arguments = call->part(Object::kArguments).items;
    if (arguments.size() != 3) refuse();
    Object* contents = arguments[2];
    Object::Items parts = {arguments[0], empty_tuple_};
    if (contents->kind == Kind::kList || contents->kind == Kind::kDict) {
      parts.resize(contents->kind == Kind::kList ? Object::kAppended : Object::kAssigned, none_);
      parts.push_back(contents);
    } else if (contents->kind != Kind::kNone) {
      parts[1] = contents->kind == Kind::kTuple ? contents : with_items(Kind::kTuple, {contents});
    }
    return with_items(Kind::kNew, std::move(parts));
  }

  Object*& part_of_top(Object::Part part) {
    if (!top()->is_instance()) refuse();
    Object::Items& parts = top()->items;
    if (parts.size() <= part) parts.resize(part + 1, none_);
    return parts[part];
  }

  void extend(Kind kind, const Object::Items& items) {
    Object* target = top();
    if (target->is_instance() && kind != Kind::kSet) {
      Object*& part = part_of_top(kind == Kind::kList ? Object::kAppended : Object::kAssigned);
      target = part = part == none_ ? add({kind}) : part;
    }
    if (target->kind != kind || (kind == Kind::kDict && items.size() % 2 != 0)) refuse();
    target->items.insert(target->items.end(), items.begin(), items.end());
  }

  // Python numbers its memo from 0, or from 1, without gaps.
  void remember(std::size_t place) {
    if (std::cmp_greater(place, in_.taken())) refuse();
    if (place >= memo_.size()) memo_.resize(place + 1);
    memo_[place] = top();
  }

  Object* recall(std::size_t place) const {
    if (place >= memo_.size() || memo_[place] == nullptr) refuse();
    return memo_[place];
  }

  std::size_t floor() const { return marks_.empty() ? 0 : marks_.back(); }

  Object* top() const {
    if (stack_.size() <= floor()) refuse();
    return stack_.back();
  }

  Object* pop() { return pop(1)[0]; }

  Object::Items pop(std::size_t count) {
    if (stack_.size() < floor() + count) refuse();
    Object::Items items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Object::Items pop_to_mark() {
    if (marks_.empty()) refuse();
    Object::Items items = pop(stack_.size() - floor());
    marks_.pop_back();
    return items;
  }

  Pickle& pickle_;
  Cursor in_;
  Object::Items stack_;
  Object::Items memo_;
  std::vector<std::size_t> marks_;
  std::int64_t copied_pairs_ = 0;
  Object* const none_ = add({});
  Object* const empty_tuple_ = add({Kind::kTuple});
  std::array<Object*, 256> small_integers_ = {};
};

Pickle::Pickle(const ReadableFile& file, std::int64_t offset) {
  Machine(*this, file, offset).run();
}

}  // namespace shardkeep::pytorch
