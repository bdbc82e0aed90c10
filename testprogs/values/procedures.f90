! Fortran passes arguments by reference, and adds hidden ones for the lengths of strings and for some results.
module procedures
  implicit none
  type pair
    integer :: left
    real(8) :: right
  end type
contains
  integer function t_by_reference(count, ratio, is_last)
    integer, intent(in) :: count
    real(8), intent(in) :: ratio
    logical, intent(in) :: is_last
    t_by_reference = merge(-count, int(ratio), is_last)
  end function
  real function t_by_value(count, ratio)
    integer, value :: count
    real, value :: ratio
    t_by_value = count * ratio
  end function
  function t_strings(fixed, assumed, last) result(joined)
    character(len=3), intent(in) :: fixed
    character(len=*), intent(in) :: assumed
    integer, intent(in) :: last
    character(len=8) :: joined
    joined = fixed // assumed(1:last)
  end function
  complex(8) function t_arrays(fixed, shaped, item, absent)
    integer, intent(in) :: fixed(3), shaped(:)
    type(pair), intent(in) :: item
    integer, intent(in), optional :: absent
    t_arrays = cmplx(sum(fixed) + sum(shaped) + item%left, item%right, 8)
    if (present(absent)) t_arrays = absent
  end function
  type(pair) function t_pair(wide)
    real(10), intent(in) :: wide
    t_pair = pair(1, wide)
  end function
end module
program main
  use procedures
  print *, t_by_reference(7, 2.5d0, .true.), t_by_value(3, 0.5), t_strings("abc", "defg", 2)
  print *, t_arrays([1, 2, 3], [4, 5], pair(6, 0.5d0)), t_pair(2.5_10)
end program
